// What becomes of a group's sums while they are still in cache: scales, bias, activation, gating and the residual.
#pragma once

#include "elementwise/instructions.h"
#include "tiling/linear.h"

namespace atb {

// The rows at hand, which `chosen` numbers from the start of their batch entry, and the matrix that they meet.
struct Rows {
  int64_t batch, matrix, count;
};

// The sums of one group: kPanel for each row, and `to_up` further on those of a gate's second half.
struct GroupSums {
  float* data;
  int64_t to_up;
};

struct Epilogue : LinearArguments {
  const int64_t columns = out.size(2), parts = gated ? 2 : 1;
  const bool integers = x.dtype() == DType::INT8;

  // The rows go in strips, each of which stays in L1 through all the steps.
  void store_group(const Rows& rows, int64_t group, GroupSums sums) const {
    const int64_t column = group * kPanel, n = std::min(kPanel, columns - column);
    Columns known[2];
    for (int64_t part = 0; part < parts && (scales || bias); ++part) {
      read_columns(known[part], rows.matrix, part * columns + column, n);
    }
    for (int64_t first = 0; first < rows.count; first += kStrip, sums.data += kStrip * kPanel) {
      const Strip strip{rows.batch, chosen + first, std::min(kStrip, rows.count - first)};
      for (int64_t part = 0; part < parts && (scales || bias); ++part) {
        scale_and_shift(strip, known[part], sums.data + part * sums.to_up);
      }
      if (activation.size) activate(sums, strip.count * kPanel);
      store_strip(strip, column, n, sums.data);
    }
  }

 private:
  static constexpr int64_t kStrip = 16;

  struct Strip {
    int64_t batch;
    const int64_t* rows;
    int64_t count;
  };

  // Of a whole panel. Without scales they are ones, and without a bias -0, so that no bit changes.
  struct Columns {
    alignas(64) float scale[kPanel], shift[kPanel];
    int32_t whole_shift[kPanel];
  };

  void read_columns(Columns& known, int64_t matrix, int64_t column, int64_t n) const {
    std::fill_n(known.scale, kPanel, 1.f), std::fill_n(known.shift, kPanel, -0.f);
    if (const Row first = scales.row(matrix, column); first.bytes(scales.stride(1)) == sizeof(float)) {
      prefetch(first + kPanel, kPanel);
      write(known.scale, n, [=](auto at) ATB_FORMULA { return at(first.as<float>()); });
    } else {
      for (int64_t j = 0; j < n && scales; ++j) known.scale[j] = *scales.row(matrix, column + j).as<float>();
    }
    if (integers) {
      std::fill_n(known.whole_shift, kPanel, 0);
      if (bias) std::copy_n(bias.row(matrix, column).as<int32_t>(), n, known.whole_shift);
    } else if (bias) {
      prefetch(bias.row(matrix, column) + kPanel, kPanel);
      widen_into(known.shift, bias.row(matrix, column), n);
    }
  }

  void scale_and_shift(const Strip& strip, const Columns& known, float* sums) const {
    for (int64_t r = 0; r < strip.count && integers; ++r) to_floats(sums + r * kPanel, known.whole_shift);
    const bool by_row = bool(row_scales);
    for (int64_t r = 0, count = strip.count; r < count; ++r, sums += kPanel) {
      const Vec factor(by_row ? *row_scales.row(strip.batch, strip.rows[r]).as<float>() : 1.f);
      write(sums, kPanel, [&](auto at) ATB_FORMULA { return at(sums) * at(known.scale) * factor + at(known.shift); });
    }
  }

  void activate(GroupSums sums, int64_t count) const {
    constexpr int64_t kSteps = std::extent_v<decltype(activation.items)>;
    alignas(64) float results[kSteps][kStrip * kPanel];
    const float* registers[2 + kSteps];
    for (int64_t part = 0; part < parts; ++part) registers[part] = sums.data + part * sums.to_up;
    for (int64_t i = 0; i < activation.size; ++i) {
      float* const place = i + 1 < activation.size ? results[i] : sums.data;
      execute(activation[i], place, registers, count);
      registers[parts + i] = place;
    }
  }

  // A core follows few rows by itself, so each asks for its part of the next group.
  void store_strip(const Strip& strip, int64_t column, int64_t n, float* sums) const {
    if (residual) {
      for_rows(residual, strip, column, n, [=](int64_t r, const auto* skip, auto width) ATB_FORMULA {
        float* const y = sums + r * kPanel;
        write(y, width, [=](auto at) ATB_FORMULA { return at.fetch(skip + kPanel), at(y) + at(skip); });
      });
    }
    for_rows(out, strip, column, n, [=](int64_t r, auto* result, auto width) ATB_FORMULA {
      write(result, width, [=](auto at) ATB_FORMULA { return at.fetch(result + kPanel), at(sums + r * kPanel); });
    });
  }

  // Calls body(row of the strip, its values in the tensor, n). For a whole panel, n is a constant.
  template <class Body>
  static ATB_INLINE void for_rows(Tensor tensor, Strip strip, int64_t column, int64_t n, Body body) {
    visit(tensor.row(strip.batch, 0, column), [=, stride = tensor.stride(1)](auto* first) ATB_FORMULA {
      const auto each = [=](auto width) ATB_FORMULA {
        for (int64_t r = 0; r < strip.count; ++r) body(r, first + strip.rows[r] * stride, width);
      };
      n == kPanel ? each(std::integral_constant<int64_t, kPanel>()) : each(n);
    });
  }

  // In 64 bits, as a bias may carry the sum out of 32.
  static void to_floats(float* sums, const int32_t* shift) {
    for (int64_t j = 0; j < kPanel; ++j) sums[j] = float(int64_t{std::bit_cast<int32_t>(sums[j])} + shift[j]);
  }
};

}  // namespace atb
