// What multiplies one weight format by one dot product.
#pragma once

#include <array>

#include "matmul/operands.h"

namespace atb {

inline constexpr int kMaxTileRows = 12;

// Fewer do not repay the latency of a matrix unit.
inline constexpr int kManyRows = 8;

// Streams run fastest with this lead.
inline constexpr int64_t kStreamLead = 1024;

// On older Intel cores, a few 64-bit divisions take a tenth as long as a small tile.
inline uint32_t small_ceil_div(uint32_t value, uint32_t divisor) { return (value + divisor - 1) / divisor; }

// A register tile's share of a product.
struct Tile {
  const std::byte* a;
  int64_t a_row_bytes;
  const Panel* panels;  // one, or one for each stream
  int64_t steps, column;
  Sums sums;               // with several streams, a row for each
  const std::byte* ahead;  // where fetching from memory goes on meanwhile
  int64_t ahead_bytes;     // for each step
  int64_t ahead_gap = 0;   // with several streams, from one's `ahead` to the next's
};

struct Microkernel {
  struct Shape {
    void (*run)(const Tile&);
    int64_t columns;
  };

  std::array<Shape, kMaxTileRows> by_rows;
  int64_t tile_rows;
  void (*stream)(const Tile&);  // one row, by `streams` whole panels
  int64_t streams;

  // Past `direct_rows` rows, a panel is unpacked once, to a format that costs its tiles less.
  int64_t direct_rows;
  void (*unpack)(Panel panel, int64_t steps, std::byte* out);
  Format unpacked;

  // A matrix unit has no register tiles, and takes the whole product.
  void (*whole)(const Operand& a, const Panel& panel, const Sums& sums, const std::byte* upcoming);
  // Or it takes the place of many tiles, to the same effect.
  void (*many_rows)(const Operand& a, const Panel& panel, const Sums& sums, Fetch next);
};

using Microkernels = std::array<std::array<Microkernel, std::size(kDotGroupBytes)>, std::size(kFormatSteps)>;

// The table has two halves, which compile side by side.
const Microkernels& microkernels_of_values(bool plain);
const Microkernels& microkernels_of_codes(bool plain);

const Microkernel& microkernel(const Multiplier& multiplier, Format format);

}  // namespace atb
