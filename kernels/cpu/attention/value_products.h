// sums = weights @ v, with the weights in fp32 or in bf16.
#pragma once

#include "attention/key_products.h"

namespace atb {

struct ValueProducts : KeyProducts {
  static constexpr int64_t kRowsInPlace = 6;

  // `weights` is the first row, indexed by position. The keys go in pieces, whose panels stay in L1.
  void weigh(const Work& work, Span keys, const float* weights, int64_t rows, Sums sums) const {
    for (int64_t first = keys.begin / piece * piece; first < keys.end; first += piece, sums.resume = true) {
      const Span some = keys.within({first, first + piece});
      if (value_multiplier.dot == Dot::FLOAT32) {
        weigh_in_floats(work, some, weights, rows, sums);
      } else {
        weigh_in_pairs(work, some, weights, rows, sums);
      }
    }
  }

  // A few rows read the cache where it lies; many share a widened panel.
  void weigh_in_floats(const Work& work, Span keys, const float* weights, int64_t rows, Sums sums) const {
    const auto add = [&](Span run, int64_t column, const Panel& values) {
      multiply({value_multiplier, weights + run.begin, 4 * score_stride, rows, run.size()}, values,
               {sums.data + column, sums.stride, sums.resume || run.begin > keys.begin});
    };
    if (rows <= kRowsInPlace && padded == value_width && is_plain(v)) {
      return for_pages(v, work.sequence, work.kv_head, keys, [&](Span run, Row row) {
        for (int64_t column = 0; column < padded; column += kPanel)
          add(run, column, rows_as_panel(row + column, v.stride(1)));
      });
    }
    find_values(work, keys, keys.begin);
    for (int64_t column = 0; column < padded; column += kPanel) add(keys, column, widened_values(keys.size(), column));
  }

  // Notes where each value lies, counting from position `first`.
  void find_values(const Work& work, Span keys, int64_t first) const {
    for_pages(v, work.sequence, work.kv_head, keys, [&](Span run, Row row) {
      for (int64_t i = 0; i < run.size(); ++i)
        value_rows[run.begin - first + i] = intptr_t((row + i * v.stride(1)).data);
    });
  }

  Row value_row(int64_t i) const { return {reinterpret_cast<std::byte*>(value_rows[i]), v.dtype()}; }

  Panel widened_values(int64_t count, int64_t column) const {
    const int64_t n = std::min(kPanel, value_width - column);
    if (n == kPanel && is_plain(v)) {
      visit(v.row(), [=, rows = value_rows, lines = value_buffer]<class T>(T*) ATB_FORMULA {
        for (int64_t i = 0; i < count; ++i) {
          const T* const values = reinterpret_cast<const T*>(rows[i]) + column;
          write(lines + i * kPanel, kPanel, [=](auto at) ATB_FORMULA { return at(values); });
        }
      });
    } else {
      std::fill_n(value_buffer, count * kPanel, 0.f);
      for (int64_t i = 0; i < count; ++i) widen_head(value_buffer + i * kPanel, v, value_row(i), column, n);
    }
    return rows_as_panel(as_row(value_buffer), kPanel);
  }

  // What a dot product sums at once is fixed by position, wherever the keys begin.
  void weigh_in_pairs(const Work& work, Span keys, const float* weights, int64_t rows, Sums sums) const {
    const int64_t first = keys.begin / kGroup * kGroup, skipped = keys.begin - first, count = keys.end - first;
    for (int64_t r = 0; r < rows; ++r) {
      round_weights(weight_buffer + r * weight_bytes, weights + r * score_stride + first, skipped, count);
    }
    std::fill_n(value_rows, skipped, 0);
    find_values(work, keys, first);
    for (int64_t column = 0; column < padded; column += kPanel) {
      const Panel values = paired_values(skipped, count, column);
      for (int64_t term = 0; term < weight_terms; ++term) {
        multiply({value_multiplier, weight_buffer + 2 * piece * term, weight_bytes, rows, count}, values,
                 {sums.data + column, sums.stride, sums.resume || term});
      }
    }
  }

  // Two terms keep 15 bits of a weight. The first falls short, so that both are positive and an infinite value gives
  // no NaN.
  void round_weights(std::byte* place, const float* weights, int64_t skipped, int64_t count) const {
    bf16* const first = reinterpret_cast<bf16*>(place);
    const Vec share(weight_terms > 1 ? 127.f / 128 : 1.f);
    write(first, count, [=](auto at) ATB_FORMULA { return at(weights) * share; });
    if (weight_terms > 1) write(first + piece, count, [=](auto at) ATB_FORMULA { return at(weights) - at(first); });
    for (int64_t i = 0; i < weight_terms; ++i) {
      const Row term = Row{place, DType::BFLOAT16} + i * piece;
      if (skipped) write_zeros(term, skipped);
      if (count % kGroup) write_zeros(term + count, kGroup - count % kGroup);
    }
  }

  Panel paired_values(int64_t skipped, int64_t count, int64_t column) const {
    const int64_t n = std::min(kPanel, value_width - column);
    if (skipped || count % 2 || n < kPanel) {
      const auto row = [&](int64_t i) { return value_rows[i] ? value_row(i) + column : Row{}; };
      return stack_into_panel(row, count, v.dtype(), n, value_buffer);
    }
    const auto row = [=, rows = value_rows](int64_t i) { return reinterpret_cast<const bf16*>(rows[i]) + column; };
    float* line = value_buffer;
    for (int64_t i = 0; i < count; i += 2, line += kPanel) {
      write(line, kPanel, [low = row(i), high = row(i + 1)](auto at) ATB_FORMULA {
        return as_floats(as_bits(at(low)) >> 16) | at(high);
      });
    }
    return {as_row(value_buffer).data, Format::BFLOAT16};
  }
};

}  // namespace atb
