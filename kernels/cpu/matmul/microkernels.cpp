// The table of microkernels, by weight format and dot product.
#include <limits>

#include "matmul/matrix_tile.h"
#include "matmul/tile.h"

#if defined(__aarch64__)
#include "matmul/arm.h"
#else
#include "matmul/x86.h"
#endif

// A row's sums do not depend on its tile, so one row is enough of the twins to check a processor against.
// The tests' harness builds the whole tile, which then runs on any machine.
#ifndef ATB_PLAIN_TILE_ROWS
#define ATB_PLAIN_TILE_ROWS 1
#endif

namespace atb {
namespace {

using Twins = Plain<16, 32>;

constexpr int kAnyRows = std::numeric_limits<int>::max();

template <class L>
constexpr int tile_rows(Dot dot) {
  if (std::is_same_v<L, Twins>) return ATB_PLAIN_TILE_ROWS;
  // The weights of a matrix instruction take twice the registers.
  return L::kRegisters * (dot == Dot::INT8_MATRIX ? 2 : 3) / 4 / tile_vectors<L>(kMaxTileRows);
}

template <class L>
constexpr int streams(Format format, Dot dot) {
  const int spare = format == Format::BFLOAT12 ? 8 : 4, each = kPanel / L::kLanes * (dot == Dot::INT8_MATRIX ? 2 : 1);
  return std::is_same_v<L, Twins> && ATB_PLAIN_TILE_ROWS == 1 ? 1 : std::clamp((L::kRegisters - spare) / each, 1, 3);
}

// Up to kDirectRows rows, the format is unpacked in registers. Past them, it is unpacked once, to the dot's vectors.
template <class L, Format kFormat, Dot kDot, int kDirectRows = kAnyRows>
constexpr Microkernel make() {
  constexpr int kRows = std::min(tile_rows<L>(kDot), kDirectRows), kStreams = streams<L>(kFormat, kDot);
  Microkernel kernel{{}, kRows, RegisterTile<L, kFormat, kDot, 1, kStreams>::run, kStreams, kDirectRows, {}, {}, {}};
  [&]<int... r>(std::integer_sequence<int, r...>) {
    ((kernel.by_rows[r] = {RegisterTile<L, kFormat, kDot, r + 1>::run, tile_vectors<L>(r + 1) * L::kLanes}), ...);
  }(std::make_integer_sequence<int, kRows>());
  if constexpr (kDirectRows < kAnyRows) {
    kernel.unpack = unpack<L, kFormat, kDot>;
    kernel.unpacked = kDot == Dot::FLOAT32 ? Format::FLOAT32 : kDot == Dot::BFLOAT16 ? Format::BFLOAT16 : Format::INT16;
  }
  return kernel;
}

template <class M, class L, Format kFormat>
constexpr Microkernel make_for_matrices() {
  constexpr auto kUnpack = unpack<L, kFormat, Dot::BFLOAT16>;
  return {{}, 2 * kMatrixRows, {}, 1, 0, kUnpack, Format::BFLOAT16, MatrixTile<M, L, kFormat>::run};
}

using Table = std::array<std::array<Microkernel, std::size(kDotGroupBytes)>, std::size(kFormatSteps)>;

template <class L, class M, bool kBf16, bool kDots>
constexpr Table make_table() {
  using enum Format;
  // With 16 registers, only a small tile has room to unpack in them.
  constexpr int kFew = std::min(L::kRegisters > 16 && L::kLanes > 4 ? 8 : 2, tile_rows<L>(Dot::FLOAT32));
  // Widening bf16 in the tile takes turns from AVX-512's two multipliers. Narrower vectors have a port to spare.
  constexpr bool kWidenOnce = L::kLanes == 16;

  Table table{};
  const auto row = [&]<Format kFormat, Dot kDot, int kDirectRows = kAnyRows>() {
    table[int(kFormat)][int(kDot)] = make<L, kFormat, kDot, kDirectRows>();
  };
#define ATB_ROW(...) row.template operator()<__VA_ARGS__>()
  ATB_ROW(FLOAT32, Dot::FLOAT32);
  ATB_ROW(FLOAT16, Dot::FLOAT32, kWidenOnce ? 24 : kAnyRows);
  ATB_ROW(BFLOAT16, Dot::FLOAT32, kWidenOnce ? 24 : kAnyRows);
  ATB_ROW(BFLOAT16_ROWS, Dot::FLOAT32, 6);
  ATB_ROW(INT16, Dot::INT16);
  ATB_ROW(INT8, Dot::INT16, kFew);
  if constexpr (kBf16) ATB_ROW(BFLOAT16, Dot::BFLOAT16);
  if constexpr (L::kLanes >= kMinBfloat12Lanes) {
    ATB_ROW(BFLOAT12, Dot::FLOAT32, kFew);
    ATB_ROW(BFLOAT12, Dot::BFLOAT16, kFew);
  }
  if constexpr (kDots) {
    ATB_ROW(INT8, Dot::INT8);
    ATB_ROW(INT8_GROUPED, Dot::INT8);
  }
  if constexpr (kDots && L::kLanes > 4) {
    ATB_ROW(INT16, Dot::INT16_FUSED);
    ATB_ROW(INT8, Dot::INT16_FUSED, kFew);
  }
  if constexpr (requires { L::add_matrices; }) {
    ATB_ROW(INT8, Dot::INT8_MATRIX);
    ATB_ROW(INT8_GROUPED, Dot::INT8_MATRIX);
  }
#undef ATB_ROW
  if constexpr (!std::is_void_v<M>) {
    [&]<Format... kFormats>() {
      ((table[int(kFormats)][int(Dot::BFLOAT16_MATRIX)] = make_for_matrices<M, L, kFormats>()), ...);
    }.template operator()<BFLOAT16, BFLOAT12, INT8>();
  }
  return table;
}

constexpr Table kNative = make_table<Native, NativeMatrices, Native::kHasBf16, Native::kHasDots>();
constexpr Table kPlain = make_table<Twins, PlainMatrices, true, true>();

}  // namespace

const Microkernel& microkernel(const Multiplier& multiplier, Format format) {
  const Microkernel& kernel = (multiplier.plain ? kPlain : kNative)[int(format)][int(multiplier.dot)];
  if (!kernel.tile_rows) __builtin_trap();  // the processor's row names a dot product that this library lacks
  return kernel;
}

}  // namespace atb
