// Products of a few rows of fp32 with rows that lie anywhere and are read once, as a cache's heads are in decode.
//
// Memory bounds them, so they ask for the next rows line by line, in step with the arithmetic. Their sums are the
// chains that `multiply` makes with the native Dot::FLOAT32, bit for bit.
#pragma once

#include "matmul/operands.h"

namespace atb {

// How many rows memory is ahead of the arithmetic.
inline constexpr int64_t kRowsAhead = 2 * kPanel;

struct Scattered {
  const std::byte* const* rows;  // after the last come kRowsAhead + kPanel more, which are only fetched
  DType dtype;                   // a float
  int64_t fetched_bytes;         // of each row
};

// sums = a @ b^T, where b has `count` rows. That and a's depth are multiples of kPanel.
void multiply_transposed(const Operand& a, const Scattered& b, int64_t count, float* sums, int64_t stride);

// sums = a @ b, where b has `width` columns, which is a multiple of kPanel.
void multiply_scattered(const Operand& a, const Scattered& b, int64_t width, float* sums, int64_t stride);

}  // namespace atb
