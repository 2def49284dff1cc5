// sums = weights @ v, with the weights in fp32 or in bf16.
#pragma once

#include "attention/key_products.h"

namespace atb {

struct ValueProducts : KeyProducts {
  static constexpr int64_t kRowsInPlace = 6;

  // A row's first term in bf16, indexed by position. The second follows a chunk later.
  bf16* narrow_weights(int64_t row, Span keys) const {
    return reinterpret_cast<bf16*>(weight_buffer + row * weight_bytes) - (keys.begin - in_chunk(keys.begin));
  }

  // The keys go in pieces, whose panels stay in L1.
  void weigh(const Work& work, Span keys, Span rows, Sums sums) const {
    const float* const weights = scores_of(rows.begin, keys);
    for (int64_t first = keys.begin / piece * piece; first < keys.end; first += piece, sums.resume = true) {
      const Span some = keys.within({first, first + piece});
      if (value_multiplier.dot == Dot::FLOAT32) {
        weigh_in_floats(work, some, weights, rows.size(), sums);
      } else {
        weigh_in_pairs(work, some, rows, sums);
      }
    }
  }

  // How often `weigh` calls `keep_busy`, at least.
  int64_t value_steps(Span keys) const { return ceil_div(keys.size(), piece) * 2 * padded / kPanel; }

  // A few rows read the cache where it lies; many share a widened panel.
  void weigh_in_floats(const Work& work, Span keys, const float* weights, int64_t rows, Sums sums) const {
    const auto add = [&](Span run, int64_t column, const Panel& values) {
      keep_busy();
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
    const auto places = reinterpret_cast<const std::byte**>(value_rows);
    for_pages(v, work.sequence, work.kv_head, keys, [&](Span run, Row row) {
      note_places(places + (run.begin - first), row.data, row.bytes(v.stride(1)), run.size());
    });
  }

  Row value_row(int64_t i) const { return {reinterpret_cast<std::byte*>(value_rows[i]), v.dtype()}; }

  Panel widened_values(int64_t count, int64_t column) const {
    const int64_t n = std::min(kPanel, value_width - column);
    keep_busy();
    if (n == kPanel && v.rank() == 4) {
      const auto widen_lines = [=, rows = value_rows, lines = panel_buffer]<class T>(T*) ATB_FORMULA {
        for (int64_t i = 0; i < count; ++i) {
          const T* const values = reinterpret_cast<const T*>(rows[i]) + column;
          write(lines + i * kPanel, kPanel, [=](auto at) ATB_FORMULA { return at(values); });
        }
      };
      is_plain(v) ? visit(v.row(), widen_lines) : widen_lines(v.row().as<int8_t>());
    } else {
      std::fill_n(panel_buffer, count * kPanel, 0.f);
      for (int64_t i = 0; i < count; ++i) widen_head(panel_buffer + i * kPanel, v, value_row(i), column, n);
    }
    return rows_as_panel(as_row(panel_buffer), kPanel);
  }

  // What a dot product sums at once is fixed by position, wherever the keys begin.
  void weigh_in_pairs(const Work& work, Span keys, Span rows, Sums sums) const {
    const int64_t first = keys.begin / kGroup * kGroup, count = keys.end - first;
    const Span present{keys.begin - first, count};
    const bf16* const weights = narrow_weights(rows.begin, keys) + first;
    find_values(work, keys, first);
    for (int64_t column = 0; column < padded; column += kPanel) {
      keep_busy();
      scaled_heads ? pair_values<int8_t>(present, column) : pair_values<bf16>(present, column);
      keep_busy();
      for (int64_t term = 0; term < weight_terms; ++term) {
        multiply({value_multiplier, weights + term * chunk, weight_bytes, rows.size(), count},
                 {as_row(panel_buffer).data, Format::BFLOAT16}, {sums.data + column, sums.stride, sums.resume || term});
      }
    }
  }

  // Values that are not `present` count as zeros.
  template <class T>
  void pair_values(Span present, int64_t column) const {
    static constexpr T kZeros[kPanel] = {};
    float* line = panel_buffer;
    const int64_t n = std::min(kPanel, value_width - column);
    const auto row = [=, rows = value_rows](int64_t i) { return reinterpret_cast<const T*>(rows[i]) + column; };
    const auto pair = [&](const T* low, const T* high, int64_t lanes) ATB_FORMULA {
      write(line, lanes, [=](auto at) ATB_FORMULA {
        if constexpr (std::is_same_v<T, bf16> && std::is_same_v<decltype(at), Whole>) {
          return as_floats(load_halves(low + at.index)) | at(high);
        } else {
          return as_pairs(at(low), at(high));
        }
      });
    };
    int64_t i = 0;
    if (!present.begin && n == kPanel) {
      for (; i + 1 < present.end; i += 2, line += kPanel) pair(row(i), row(i + 1), kPanel);
    }
    const auto row_or_zeros = [&](int64_t j) { return j >= present.begin && j < present.end ? row(j) : kZeros; };
    for (; i < present.end; i += 2, line += kPanel) {
      pair(row_or_zeros(i), row_or_zeros(i + 1), n);
      std::fill(line + n, line + kPanel, 0.f);
    }
  }
};

}  // namespace atb
