// Makes the entries of the table of microkernels.
#pragma once

#include <limits>

#include "matmul/native.h"
#include "matmul/tile.h"

// A row's sums do not depend on its tile, so one row is enough of the twins to check a processor against.
// The tests' harness builds the whole tile, which then runs on any machine.
#ifndef ATB_PLAIN_TILE_ROWS
#define ATB_PLAIN_TILE_ROWS 1
#endif

namespace atb {

using Twins = Plain<16, 32>;

inline constexpr int kAnyRows = std::numeric_limits<int>::max();

template <class L>
constexpr int tile_rows(Dot dot) {
  if (std::is_same_v<L, Twins>) return ATB_PLAIN_TILE_ROWS;
  // The weights of a matrix instruction take twice the registers, and pairs need some for their products.
  return L::kRegisters * (dot == Dot::INT8_MATRIX || dot == Dot::INT8_PAIRS ? 2 : 3) / 4 /
         tile_vectors<L>(kMaxTileRows);
}

template <class L>
constexpr int streams(Format format, Dot dot) {
  if (format == Format::FLOAT8) return 1;  // it is bound by its unpacking
  const int spare = format == Format::BFLOAT12 || dot == Dot::INT8_PAIRS ? 8 : 4,
            each = kPanel / L::kLanes * (dot == Dot::INT8_MATRIX ? 2 : 1);
  return std::is_same_v<L, Twins> && ATB_PLAIN_TILE_ROWS == 1 ? 1 : std::clamp((L::kRegisters - spare) / each, 1, 3);
}

constexpr Format unpacked_for(Format format, Dot dot) {
  if (dot == Dot::FLOAT32) return Format::FLOAT32;
  if (dot == Dot::BFLOAT16) return Format::BFLOAT16;
  return !span_of(format) ? Format::INT16 : span_of(format) < kGroup ? Format::HALVES8 : Format::CODES8;
}

// Up to kDirectRows rows, the format is unpacked in registers. Past them, it is unpacked once, to the dot's vectors.
template <class L, Format kFormat, Dot kDot, int kDirectRows = kAnyRows>
constexpr void add_row(Microkernels& table) {
  constexpr int kRows = std::min(tile_rows<L>(kDot), kDirectRows), kStreams = kRows ? streams<L>(kFormat, kDot) : 1;
  Microkernel& kernel = table[int(kFormat)][int(kDot)];
  kernel.tile_rows = kRows, kernel.streams = kStreams, kernel.direct_rows = kDirectRows;
  if constexpr (kRows > 0) kernel.stream = RegisterTile<L, kFormat, kDot, 1, kStreams>::run;
  [&]<int... r>(std::integer_sequence<int, r...>) {
    ((kernel.by_rows[r] = {RegisterTile<L, kFormat, kDot, r + 1>::run, tile_vectors<L>(r + 1) * L::kLanes}), ...);
  }(std::make_integer_sequence<int, kRows>());
  if constexpr (kDirectRows < kAnyRows) {
    kernel.unpack = unpack<L, kFormat, kDot>, kernel.unpacked = unpacked_for(kFormat, kDot);
  }
}

}  // namespace atb
