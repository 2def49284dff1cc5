// The matrix product under Linear, attention and RopeMatrix.
//
// Every sum is one chain of multiply-adds in the order of the reduction, whatever the tile, the panel's
// format or the number of rows. That is why a token's bits do not depend on its batch.
#pragma once

#include "common/row.h"

namespace atb {

// kPanel columns of the right-hand matrix. One step holds them all for one k, or for two if `paired`:
// then the two values of a column lie side by side, and widen with a shift and a mask.
struct Panel {
  const std::byte* data;
  DType dtype;
  bool paired;
  int64_t step_bytes;

  static Panel plain(Row first, int64_t stride) { return {first.data, first.dtype, false, first.bytes(stride)}; }

  // As weights are packed ahead of time.
  static Panel packed(Row first) {
    const bool paired = first.dtype == DType::BFLOAT16 || first.dtype == DType::INT8;
    return {first.data, first.dtype, paired, first.bytes(paired ? 2 * kPanel : kPanel)};
  }

  int64_t steps(int64_t depth) const { return paired ? ceil_div(depth, 2) : depth; }
  Panel from(int64_t k) const { return {data + steps(k) * step_bytes, dtype, paired, step_bytes}; }
};

// The left-hand matrix: fp32, or Q16 for an int8 panel. An odd depth needs a zero after each row.
struct Operand {
  const void* data;
  int64_t row_bytes, rows, depth;

  static Operand floats(const float* data, int64_t stride, int64_t rows, int64_t depth) {
    return {data, stride * 4, rows, depth};
  }
};

struct Sums {
  float* data;  // kPanel for each row
  int64_t stride;
  bool resume;  // carry on from the values there
};

// `upcoming` is the next panel in a stream from memory, which is fetched meanwhile. It may be null.
void multiply(const Operand& a, const Panel& panel, const Sums& sums, const std::byte* upcoming = nullptr);

// One row by `count` panels, `panel_bytes` apart, into count * kPanel sums. Bound by memory, not arithmetic.
void multiply_row(const Operand& a, Panel panel, int64_t panel_bytes, int64_t count, float* sums);

// A panel whose columns are `depth` values from each of kPanel rows. Null rows count as zeros.
// `buffer` holds kPanel * depth floats, with the depth rounded up to even.
Panel transpose_into_panel(const std::byte* const* rows, DType dtype, int64_t depth, float* buffer);

}  // namespace atb
