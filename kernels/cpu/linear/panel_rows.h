// For the kernels that pack a weight [matrices, parts, columns, n], in which the panels of the parts alternate.
#pragma once

#include "matmul/matmul.h"

namespace atb {

// The rows that make up panel p, from `first` on. Those past the end repeat the last, and their sums are never stored.
inline void find_panel_rows(const std::byte** rows, Tensor weight, int64_t p, int64_t first) {
  const int64_t parts = weight.size(1), groups = ceil_div(weight.size(2), kPanel);
  const Row start = weight.row(p / parts / groups, p % parts, 0, first);
  for (int64_t j = 0, column = p / parts % groups * kPanel; j < kPanel; ++j) {
    rows[j] = (start + std::min(column + j, weight.size(2) - 1) * weight.stride(2)).data;
  }
}

}  // namespace atb
