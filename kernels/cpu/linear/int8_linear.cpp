// out = (x @ weight^T + bias) * scale * token_scale, on int8 operands. The weight is read as it lies.
#include "tiling/int8_linear.h"

namespace atb {
namespace {

// Both operands widen to int16, so that no product saturates, not even that of -128 and -128.
constexpr int64_t kStep = 2 * kLanes;
constexpr int kDotRows = 4, kDotColumns = 3;

struct Dots {
  const int16_t* x;  // zeros follow each row, up to a whole step
  int64_t x_stride, depth;
  const int8_t* weight[kDotColumns];
  int64_t ahead;  // from a row of the weight to the one that takes its place in the next tile
  int32_t* sums;
  int64_t sums_stride;
};

template <int kRows>
void dot_tile(const Dots& given) {
  const Dots tile = given;  // a local stays in registers across the barrier below
  Ints sums[kRows][kDotColumns];
  const auto for_tile = [](auto body) ATB_FORMULA {
    ATB_UNROLL for (int r = 0; r < kRows; ++r) { ATB_UNROLL for (int c = 0; c < kDotColumns; ++c) body(r, c); }
  };
  const auto step = [&](int64_t k, auto source) ATB_FORMULA {
    Ints weights[kDotColumns];
    ATB_UNROLL for (int c = 0; c < kDotColumns; ++c) weights[c] = load_byte_pairs(source(c));
    for_tile([&](int r, int c) ATB_FORMULA {
      const auto* pairs = reinterpret_cast<const int32_t*>(tile.x + r * tile.x_stride + k);
      add_product(sums[r][c], Ints::load_unaligned(pairs), weights[c]);
      // A vector of x that stayed in a register would push a sum out of one.
      if constexpr (kRows * kDotColumns > kRegisters - 5) asm volatile("" ::: "memory");
    });
  };

  const int64_t whole = tile.depth / kStep * kStep;
  int8_t tails[kDotColumns][kStep] = {};
  for (int c = 0; c < kDotColumns && whole < tile.depth; ++c) {
    std::memcpy(tails[c], tile.weight[c] + whole, tile.depth - whole);
  }
  for_tile([&](int r, int c) ATB_FORMULA { sums[r][c] = 0; });
  for (int64_t k = 0; k < whole; k += kStep) {
    step(k, [&](int c) ATB_FORMULA {
      if constexpr (kRows < kDotRows) __builtin_prefetch(tile.weight[c] + tile.ahead + k);
      return tile.weight[c] + k;
    });
  }
  if (whole < tile.depth) step(whole, [&](int c) ATB_FORMULA { return tails[c]; });
  for_tile([&](int r, int c) ATB_FORMULA { tile.sums[r * tile.sums_stride + c] = reduce_add(sums[r][c]); });
}

struct Int8Linear : Int8LinearArguments {
  const int64_t depth = x.size(2), columns = out.size(2);

  void run(Block block) const {
    const int64_t column_blocks = ceil_div(columns, block_columns), row_blocks = ceil_div(x.size(1), block_rows);
    const int64_t b = block.index / column_blocks / row_blocks;
    const int64_t first_row = block.index / column_blocks % row_blocks * block_rows;
    const int64_t rows = std::min(block_rows, x.size(1) - first_row);
    const int64_t first = block.index % column_blocks * block_columns, end = std::min(first + block_columns, columns);

    float *const scales = strip_scales, *const values = strip_values;
    for (int64_t r = 0; r < rows; ++r) widen_row(wide_rows + r * padded_depth, x.row(b, first_row + r).as<int8_t>());

    for (int64_t column = first; column < end; column += strip) {
      const int64_t n = std::min(strip, end - column);
      multiply(wide_rows, rows, b, column, n, strip_sums);
      for (int64_t j = 0; j < n; ++j) scales[j] = *scale.row(b, column + j).as<float>();
      for (int64_t r = 0; r < rows; ++r) {
        add_bias(values, strip_sums + r * strip, bias.row(b, column).as<int32_t>(), n);
        const float factor = token_scale ? *token_scale.row(b, first_row + r).as<float>() : 1.f;
        write(out.row(b, first_row + r, column), n,
              [=](auto at) ATB_FORMULA { return at(values) * at(scales) * factor; });
      }
    }
  }

  void widen_row(int16_t* wide, const int8_t* row) const {
    int64_t k = 0;
    for (; k + kStep <= depth; k += kStep)
      load_byte_pairs(row + k).store_unaligned(reinterpret_cast<int32_t*>(wide + k));
    std::fill(std::copy(row + k, row + depth, wide + k), wide + padded_depth, 0);
  }

  // A tile that reaches past the last column repeats it.
  void multiply(const int16_t* wide, int64_t rows, int64_t b, int64_t column, int64_t n, int32_t* sums) const {
    static constexpr void (*kByRows[kDotRows])(const Dots&) = {dot_tile<1>, dot_tile<2>, dot_tile<3>, dot_tile<4>};
    for (int64_t j = 0; j < n; j += kDotColumns) {
      Dots tile{wide, padded_depth, depth, {}, 2 * kDotColumns * weight.stride(1), sums + j, strip};
      for (int c = 0; c < kDotColumns; ++c)
        tile.weight[c] = weight.row(b, column + std::min(j + c, n - 1)).as<int8_t>();
      for (int64_t left = rows; left > 0; left -= kDotRows) {
        kByRows[std::min<int64_t>(left, kDotRows) - 1](tile);
        tile.x += kDotRows * padded_depth, tile.sums += kDotRows * strip;
      }
    }
  }

  // In 64 bits, as a bias may carry the sum out of 32.
  static void add_bias(float* values, const int32_t* sums, const int32_t* shift, int64_t n) {
    for (int64_t j = 0; j < n; ++j) values[j] = float(int64_t{sums[j]} + (shift ? shift[j] : 0));
  }
};

Registered<Int8Linear> registered;

}  // namespace
}  // namespace atb
