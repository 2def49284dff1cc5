// Picks the best of a router's scores.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>

namespace atb {

// Fills `order` with the n indices, those of the k largest scores first and descending. Of equal scores the
// first wins. NaN ranks above all, as in torch, so that it is never dropped unseen.
inline void rank_best(const float* scores, int64_t n, int64_t k, int32_t* order) {
  std::iota(order, order + n, 0);
  std::partial_sort(order, order + k, order + n, [=](int32_t i, int32_t j) {
    const float a = scores[i], b = scores[j];
    if (std::isunordered(a, b)) return std::isnan(a) && (!std::isnan(b) || i < j);
    return a > b || (a == b && i < j);
  });
}

}  // namespace atb
