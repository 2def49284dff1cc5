// What becomes of a group's sums while they are still in cache: scales, bias, activation, gating and the residual.
#pragma once

#include "elementwise/instructions.h"
#include "tiling/linear.h"

namespace atb {

// The rows at hand, which `chosen` numbers from the start of their batch entry, and the matrix that they meet.
struct Rows {
  int64_t batch, matrix, count;
};

// The sums of one group: kPanel for each row, and `to_up` further on those of a gate's second panel.
struct GroupSums {
  float* data;
  int64_t to_up;
};

struct Epilogue : LinearArguments {
  const int64_t columns = out.size(2), parts = gated ? 2 : 1;
  const bool integers = x.dtype() == DType::INT8;

  void store_group(const Rows& rows, int64_t group, GroupSums sums) const {
    const int64_t column = group * kPanel, n = std::min(kPanel, columns - column);
    for (int64_t part = 0; part < parts && (scales || bias); ++part) {
      scale_and_shift(rows, part * columns + column, n, sums.data + part * sums.to_up);
    }
    if (activation.size) activate(sums.data, rows.count * kPanel);
    const Row skips = residual.row(rows.batch, 0, column);
    const int64_t out_stride = out.stride(1), skip_stride = residual.stride(1);
    visit(out.row(rows.batch, 0, column), [&](auto* first) ATB_FORMULA {
      float buffer[kPanel];
      for (int64_t r = 0; r < rows.count; ++r) {
        const float *const y = sums.data + r * kPanel, *const up = gated ? y + sums.to_up : nullptr;
        const float* const skip = widen(skips + chosen[r] * skip_stride, n, buffer);
        const auto* const next = first + chosen[r] * out_stride + kPanel;
        const float* const next_skip = skip ? skip + kPanel : y;
        write(first + chosen[r] * out_stride, n, [=](auto at) ATB_FORMULA {
          at.fetch(next, next_skip);  // a core follows few rows by itself
          const Vec result = up ? at(y) * at(up) : at(y);
          return skip ? result + at(skip) : result;
        });
      }
    });
  }

  void activate(float* sums, int64_t count) const {
    constexpr int64_t kTile = 8 * kPanel, kSteps = std::extent_v<decltype(activation.items)>;
    alignas(64) float results[kSteps][kTile];
    const float* registers[1 + kSteps];
    for (int64_t first = 0; first < count; first += kTile) {
      registers[0] = sums + first;
      for (int64_t i = 0; i < activation.size; ++i) {
        float* const place = i + 1 < activation.size ? results[i] : sums + first;
        execute(activation[i], place, registers, std::min(kTile, count - first));
        registers[1 + i] = place;
      }
    }
  }

  void scale_and_shift(const Rows& rows, int64_t column, int64_t n, float* sums) const {
    float scale_buffer[kPanel], shift_buffer[kPanel];
    const float* const scale = scales ? column_scales(rows.matrix, column, n, scale_buffer) : nullptr;
    const Row shifts = bias.row(rows.matrix, column);
    const float* const shift = integers ? nullptr : widen(shifts, n, shift_buffer);
    for (int64_t r = 0; r < rows.count; ++r, sums += kPanel) {
      if (integers) to_floats(sums, shifts.as<int32_t>(), n);
      const float factor = row_scales ? *row_scales.row(rows.batch, chosen[r]).as<float>() : 1.f;
      write(sums, n, [=](auto at) ATB_FORMULA {
        const Vec scaled = scale ? at(sums) * at(scale) * factor : at(sums);
        return shift ? scaled + at(shift) : scaled;
      });
    }
  }

  const float* column_scales(int64_t matrix, int64_t column, int64_t n, float* buffer) const {
    const Row first = scales.row(matrix, column);
    prefetch(first + kPanel, kPanel);
    if (first.bytes(scales.stride(1)) == sizeof(float)) return first.as<float>();
    for (int64_t j = 0; j < n; ++j) buffer[j] = *scales.row(matrix, column + j).as<float>();
    return buffer;
  }

  // In 64 bits, as a bias may carry the sum out of 32.
  static void to_floats(float* sums, const int32_t* shift, int64_t n) {
    for (int64_t j = 0; j < n; ++j) sums[j] = float(int64_t{std::bit_cast<int32_t>(sums[j])} + (shift ? shift[j] : 0));
  }
};

}  // namespace atb
