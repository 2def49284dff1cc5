// The matrix product under Linear, attention and RopeMatrix.
//
// Every sum is one chain of dot products in the order of the reduction, whatever the tile or the number of rows.
// That is why a token's bits do not depend on its batch.
#pragma once

#include "common/row.h"
#include "matmul/native.h"
#include "matmul/operands.h"

namespace atb {

// `upcoming` is the next panel in a stream from memory, which is fetched meanwhile. It may be null.
void multiply(const Operand& a, const Panel& panel, const Sums& sums, const std::byte* upcoming = nullptr);

// One core reads several streams faster than one: on Zen 3, two cores get 37 GB/s with three each, 28 with one.
inline constexpr int kMaxStreams = 3;
int64_t streams_for(const Multiplier& multiplier, Format format);

// One row by that many panels, into a row of sums for each. Bound by memory, not arithmetic.
// Codes meanwhile fetch their next `factors`, which lie `gap` further on for each stream.
void multiply_streams(const Operand& a, const Panel* panels, const Sums& sums, Fetch factors, int64_t gap);

// Writes n activations in the form that a dot product takes, and zeros up to a whole group. int8 stays as it is.
void prepare(Dot dot, std::byte* out, Row in, int64_t n);

// The next two make a panel in `buffer`, which has room for kPanel floats for each value of its whole steps.
// bf16 and int8 keep their type, and the rest become fp32.

// Its columns are `depth` values from each of kPanel rows. Null rows count as zeros.
Panel transpose_into_panel(const std::byte* const* rows, DType dtype, int64_t depth, float* buffer);

// Each lane gets two bf16 numbers, from floats that bf16 holds exactly.
ATB_INLINE Vec as_pairs(Vec low, Vec high) { return Vec(Native::Floats(Native::high_halves(low.data, high.data))); }

// One line of a panel, from `width` floats of one row or, in bf16, of two. An absent row is zeros.
void write_line(float* line, Row first, Row second, int64_t width);

// Its steps are the first `width` floats of row(0), row(1) and so on.
template <class RowAt>
Panel stack_into_panel(RowAt row, int64_t depth, DType dtype, int64_t width, float* buffer) {
  const Format format = dtype == DType::BFLOAT16 ? Format::BFLOAT16 : Format::FLOAT32;
  float* line = buffer;
  for (int64_t k = 0, step = step_of(format); k < depth; k += step, line += kPanel) {
    write_line(line, row(k), step > 1 && k + 1 < depth ? row(k + 1) : Row{}, width);
  }
  return {as_row(buffer).data, format};
}

// A panel where it lies: kPanel floats from `first` on, and again at each `stride`.
inline Panel rows_as_panel(Row first, int64_t stride) {
  const Format narrow = first.dtype == DType::FLOAT16 ? Format::FLOAT16 : Format::BFLOAT16_ROWS;
  return {first.data, first.dtype == DType::FLOAT32 ? Format::FLOAT32 : narrow, first.bytes(stride)};
}

// The values of one column of a panel of floats.
void read_column(const Multiplier& multiplier, Panel panel, int64_t column, int64_t depth, float* out);

}  // namespace atb
