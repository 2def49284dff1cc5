// Loops over vectors. A formula is written once, as a function of `at`, and serves the tail as well.
#pragma once

#include <algorithm>
#include <array>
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
  bool second = false;  // of the two that a loop takes at once

  template <class T>
  ATB_INLINE Vec operator()(const T* p) const {
    return load(p + index);
  }
  template <class T>
  ATB_INLINE void put(T* p, Vec v) const {
    store(p + index, v);
  }
  ATB_INLINE Vec pad(Vec v, float) const { return v; }
  ATB_INLINE Whole operator+(int64_t n) const { return {index + n, second}; }

  // Asks memory for this place of arrays that a later loop takes. They need not exist.
  template <class... T>
  ATB_INLINE void fetch(const T*... p) const {
    (fetch_line(p + index), ...);
  }
  // The same, for a place that this loop will reach. A core's own guesses stop at the end of each page.
  template <class... T>
  ATB_INLINE void fetch_ahead(const T*... p) const {
    fetch(p + 2048 / sizeof(T)...);
  }

 private:
  template <class T>
  ATB_INLINE void fetch_line(const T* p) const {
    if (!second || 2 * kLanes * sizeof(T) > 64) __builtin_prefetch(p, 0, 2);
  }
};

// The last few values of an array. Touches no memory beyond them.
struct Tail {
  int64_t index, count;

  template <class T>
  ATB_INLINE Vec operator()(const T* p) const {
    return load_few(p + index, count);
  }
  template <class T>
  ATB_INLINE void put(T* p, Vec v) const {
    store_few(p + index, count, v);
  }
  ATB_INLINE Vec pad(Vec v, float filler) const { return select(lane_numbers() < float(count), v, Vec(filler)); }
  Tail operator+(int64_t n) const { return {index + n, count}; }
  void fetch(const auto*...) const {}
  void fetch_ahead(const auto*...) const {}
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
    store_two(out + i, first, formula(Whole{i + kLanes, true}));
  }
  if (i + kLanes <= n) store(out + i, formula(Whole{i})), i += kLanes;
  if (const Tail tail{i, n - i}; i < n) tail.put(out, formula(tail));
}

// Rows of one length, `stride` values apart.
template <class T>
struct Strided {
  T* first;
  int64_t stride, count;

  ATB_INLINE T* operator[](int64_t row) const { return first + row * stride; }
  ATB_INLINE Strided operator+(int64_t column) const { return {first + column, stride, count}; }
};

// For short rows, such as heads: the inner loop goes down them, so that its set-up is paid once for all.
// formula(row, at) gives an array of vectors, whose places are `gap` apart.
template <class T, class Formula>
ATB_INLINE void write_rows(Strided<T> out, int64_t n, Formula formula, int64_t gap = 0) {
  int64_t i = 0;
  for (; i + 2 * kLanes <= n; i += 2 * kLanes) {
    for (int64_t r = 0; r < out.count; ++r) {
      const auto first = formula(r, Whole{i}), second = formula(r, Whole{i + kLanes, true});
      ATB_UNROLL for (size_t k = 0; k < first.size(); ++k) store_two(out[r] + k * gap + i, first[k], second[k]);
    }
  }
  for_lanes(n - i, [=](auto at) ATB_FORMULA {
    for (int64_t r = 0; r < out.count; ++r) {
      const auto rest = formula(r, at + i);
      ATB_UNROLL for (size_t k = 0; k < rest.size(); ++k) at.put(out[r] + k * gap + i, rest[k]);
    }
  });
}

// The order of the additions depends on n alone.
template <class Formula>
ATB_INLINE float sum(int64_t n, Formula formula) {
  Vec even(0.f), odd(0.f);
  int64_t i = 0;
  for (; i + 2 * kLanes <= n; i += 2 * kLanes) {
    even += formula(Whole{i});
    odd += formula(Whole{i + kLanes, true});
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

// The largest magnitude that each lane has seen. As integers, magnitudes keep their order, and NaN is the largest.
struct Magnitudes {
  Ints bits{0};

  ATB_INLINE void add(Vec v) { bits = max(bits, xsimd::bitwise_cast<int32_t>(abs(v))); }
  ATB_INLINE Vec lanes() const { return xsimd::bitwise_cast<float>(bits); }
  ATB_INLINE float largest() const { return std::bit_cast<float>(reduce_max(bits)); }
};

// (a, b) becomes (-b, a) in each pair of neighbouring lanes: a product with the imaginary unit.
ATB_INLINE Vec turn_pairs(Vec v) {
  struct Neighbour {
    static constexpr uint32_t get(size_t lane, size_t) { return lane ^ 1; }
  };
  const Vec even_signs = xsimd::bitwise_cast<float>(xsimd::batch<uint64_t>(0x80000000u));
  return swizzle(v, xsimd::make_batch_constant<uint32_t, Neighbour, Vec::arch_type>()) ^ even_signs;
}

}  // namespace atb
