// Finds the few largest values of a long row, in about the time that it takes to read it.
#pragma once

#include <cmath>
#include <functional>

#include "common/row.h"

namespace atb {

// A value and its index as one integer, so that ranking is a plain comparison. Of equal values the first ranks
// higher. NaN ranks above all, as in torch, so that it is never dropped unseen.
struct Ranked {
  uint64_t key;

  static Ranked of(float value, int64_t index) {
    const uint32_t bits = std::bit_cast<uint32_t>(value + 0.f);  // -0 becomes +0
    const uint32_t order = std::isnan(value) ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000u;
    return {uint64_t{order} << 32 | ~uint32_t(index)};
  }

  int32_t index() const { return ~uint32_t(key); }
  bool operator<(Ranked other) const { return key > other.key; }
};

// Puts the k largest of n values at the front of `ranked`, which has room for n, in descending order.
inline void find_largest(const float* values, int64_t n, int64_t k, Ranked* ranked) {
  int64_t count = 0;
  float floor = std::numeric_limits<float>::quiet_NaN();  // k values reach it; at first, none is known
  const auto keep_best = [&] {
    std::nth_element(ranked, ranked + k - 1, ranked + count);
    count = k, floor = values[ranked[k - 1].index()];
  };
  for (int64_t first = 0; first < n; first += kLanes) {
    if (first + kLanes <= n && all(load(values + first) <= floor)) continue;
    for (int64_t i = first; i < std::min(first + kLanes, n); ++i) {
      if (!(values[i] <= floor)) ranked[count++] = Ranked::of(values[i], i);
    }
    if (count >= 2 * k + 64) keep_best();
  }
  keep_best();
  std::sort(ranked, ranked + k);
}

// As int32 or int64.
inline void write_indices(Row out, const Ranked* ranked, int64_t count) {
  visit_integers(out, [&]<class T>(T* indices) {
    for (int64_t i = 0; i < count; ++i) indices[i] = T(ranked[i].index());
  });
}

}  // namespace atb
