// Loops over vectors. A formula is written once, as a function of `at`, and serves the tail as well.
#pragma once

#include <algorithm>
#include <limits>

#include "common/intrinsics.h"

namespace atb {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

ATB_INLINE Vec lane_numbers() {
  static constexpr float kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

// A whole vector's place in an array: at(p) reads there, and at.put(p, v) writes.
struct Whole {
  int64_t index;

  template <class T>
  ATB_INLINE Vec operator()(const T* p) const {
    return load(p + index);
  }
  template <class T>
  ATB_INLINE void put(T* p, Vec v) const {
    store(p + index, v);
  }
  ATB_INLINE Vec pad(Vec v, float) const { return v; }
};

// The last few values of an array. Touches no memory beyond them.
struct Tail {
  int64_t index, count;

  template <class T>
  __attribute__((noinline)) Vec operator()(const T* p) const {
    T padded[kLanes] = {};
    std::memcpy(padded, p + index, count * sizeof(T));
    return load(padded);
  }
  template <class T>
  __attribute__((noinline)) void put(T* p, Vec v) const {
    T padded[kLanes];
    store(padded, v);
    std::memcpy(p + index, padded, count * sizeof(T));
  }
  Vec pad(Vec v, float filler) const { return select(lane_numbers() < float(count), v, Vec(filler)); }
};

template <class Body>
ATB_INLINE void for_lanes(int64_t n, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) body(Whole{i});
  if (i < n) body(Tail{i, n - i});
}

template <class T, class Formula>
ATB_INLINE void write(T* out, int64_t n, Formula formula) {
  int64_t i = 0;
  for (; i + 2 * kLanes <= n; i += 2 * kLanes) {
    const Vec first = formula(Whole{i});
    store_two(out + i, first, formula(Whole{i + kLanes}));
  }
  if (i + kLanes <= n) store(out + i, formula(Whole{i})), i += kLanes;
  if (const Tail tail{i, n - i}; i < n) tail.put(out, formula(tail));
}

// The order of the additions depends on n alone.
template <class Formula>
ATB_INLINE float sum(int64_t n, Formula formula) {
  Vec even(0.f), odd(0.f);
  int64_t i = 0;
  for (; i + 2 * kLanes <= n; i += 2 * kLanes) {
    even += formula(Whole{i});
    odd += formula(Whole{i + kLanes});
  }
  if (i + kLanes <= n) even += formula(Whole{i}), i += kLanes;
  if (const Tail tail{i, n - i}; i < n) odd += tail.pad(formula(tail), 0.f);
  return reduce_add(even + odd);
}

// May overlook a NaN.
template <class Formula>
ATB_INLINE float maximum(int64_t n, Formula formula) {
  Vec best(-kInfinity);
  for_lanes(n, [&](auto at) ATB_FORMULA { best = max(best, at.pad(formula(at), -kInfinity)); });
  return reduce_max(best);
}

// (a, b) becomes (-b, a) in each pair of neighbouring lanes: a product with the imaginary unit.
ATB_INLINE Vec turn_pairs(Vec v) {
  struct Neighbour {
    static constexpr uint32_t get(size_t lane, size_t) { return lane ^ 1; }
  };
  const Vec even_signs = xsimd::bitwise_cast<float>(xsimd::batch<uint64_t>(0x80000000u));
  return swizzle(v, xsimd::make_batch_constant<uint32_t, Neighbour, Vec::arch_type>()) ^ even_signs;
}

}  // namespace atb
