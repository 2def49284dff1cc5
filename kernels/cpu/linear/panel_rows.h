// For the kernels that pack a weight [matrices, parts, columns, n], in which the panels of the parts alternate.
#pragma once

#include "matmul/matmul.h"

namespace atb {

// The matrix, the part and the first column of panel p.
inline std::array<int64_t, 3> place_of_panel(Tensor weight, int64_t p) {
  const int64_t parts = weight.size(1), groups = ceil_div(weight.size(2), kPanel);
  return {p / parts / groups, p % parts, p / parts % groups * kPanel};
}

// Its rows, from `first` on. Those past the end repeat the last, and their sums are never stored.
inline void find_panel_rows(const std::byte** rows, Tensor weight, int64_t p, int64_t first) {
  const auto [matrix, part, column] = place_of_panel(weight, p);
  for (int64_t j = 0; j < kPanel; ++j)
    rows[j] = weight.row(matrix, part, std::min(column + j, weight.size(2) - 1), first).data;
}

}  // namespace atb
