// The elementary functions on hot paths. Each lane's result depends on that lane alone.
#pragma once

#include <cmath>

#include "common/lanes.h"

namespace atb {

template <class... Rest>
ATB_INLINE Vec polynomial(Vec x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return constant;
  } else {
    return fma(polynomial(x, rest...), x, Vec(constant));
  }
}

// (2^rest - 1) / rest, for what `split_power` leaves.
ATB_INLINE Vec small_power_slope(Vec rest) {
  return polynomial(rest, 0.693147004f, 0.240222424f, 0.0555073395f, 0.00967152230f, 0.00132647436f);
}

ATB_INLINE Vec small_power(Vec rest) { return fma(small_power_slope(rest), rest, Vec(1.f)); }

// Results near and below the end of the normal range become zero.
ATB_INLINE Vec power_of_two(Vec x) {
  const auto [whole, rest] = split_power(x);
  return small_power(rest) * whole;
}

inline constexpr float kLog2E = 1.44269504f;

// exp(x) for x <= 0. Rounding the product costs accuracy only as the result becomes too small to count.
ATB_INLINE Vec exp_negative(Vec x) { return power_of_two(x * kLog2E); }

// xsimd's own overflows a little early, at 88.4. Halving the argument first does not.
ATB_INLINE Vec exp_any(Vec x) {
  const Vec root = exp(x * 0.5f);
  return root * root;
}

ATB_INLINE Vec log_any(Vec x) { return select(isnan(x), x, log(x)); }

// What rounding 1 + x loses, the quotient gives back.
ATB_INLINE Vec log1p_any(Vec x) {
  const Vec sum = x + 1.f;
  return select((sum == 1.f) | (x == kInfinity), x, log_any(sum) * (x / (sum - 1.f)));
}

// 1 + exp(-x).
ATB_INLINE Vec logistic_divisor(Vec x) {
  const auto [whole, rest] = split_power(x * -kLog2E);
  return fma(small_power(rest), whole, Vec(1.f));
}

ATB_INLINE Vec sigmoid(Vec x) { return 1.f / logistic_divisor(x); }

ATB_INLINE Vec silu(Vec x) { return x / logistic_divisor(x); }

// From exp(-2|x|) - 1, which is found without cancelling. The relative error is about 1e-6.
ATB_INLINE Vec quick_tanh(Vec x) {
  const auto [whole, rest] = split_power(abs(x) * (-2 * kLog2E));
  const Vec less_one = fma(small_power_slope(rest) * rest, whole, whole - 1.f);
  return copysign(less_one / (less_one + 2.f), x);
}

// The polynomial is a minimax fit to the logarithm of the normal distribution's tail. The result is within 7e-7.
ATB_INLINE Vec gelu(Vec x) {
  const Vec tail = power_of_two(
      polynomial(abs(x), -1.f, -1.15107024f, -0.459368110f, -0.0523881912f, 0.00730075454f, -0.000502885203f));
  return x * select(x < 0.f, tail, 1.f - tail);
}

struct SinCos {
  Vec sin, cos;

  Vec tan() const { return sin / cos; }
};

// Up to here, three terms of pi/2 reduce an angle to full precision, even next to a pole of the tangent.
inline constexpr float kLargestFastAngle = 0x1p20f;

// Replaces the lanes whose angles are larger.
SinCos sin_cos_of_huge(Vec x, SinCos fast);

// x - k * pi/2.
ATB_INLINE Vec reduce_angle(Vec x, Vec k) {
  if constexpr (kHasFma) {
    return fnma(k, Vec(-0x1.ee59dap-50f), fnma(k, Vec(-0x1.777a5cp-25f), fnma(k, Vec(0x1.921fb6p0f), x)));
  } else {
    float angles[kLanes], turns[kLanes];
    store(angles, x), store(turns, k);
    for (int i = 0; i < kLanes; ++i) {
      angles[i] = float(angles[i] - turns[i] * 0x1.921fb544p0 - turns[i] * 0x1.0b4611a626331p-34);
    }
    return load(angles);
  }
}

ATB_INLINE SinCos sin_cos(Vec x) {
  const Vec shifted = fma(x, Vec(0.636619772f), Vec(kRoundingShift));
  const Vec r = reduce_angle(x, shifted - kRoundingShift), r2 = r * r;
  const Vec sin = r * polynomial(r2, 1.f, -1 / 6.f, 1 / 120.f, -1 / 5040.f, 1 / 362880.f);
  const Vec cos = polynomial(r2, 1.f, -1 / 2.f, 1 / 24.f, -1 / 720.f, 1 / 40320.f, -1 / 3628800.f);
  // Odd quadrants exchange the two, and the next bit up gives the sign.
  const Bits quadrant = as_bits(shifted);
  const auto even = xsimd::batch_bool_cast<float>((quadrant & 1u) == 0u);
  const SinCos result{select(even, sin, cos) ^ as_floats((quadrant & 2u) << 30),
                      select(even, cos, sin) ^ as_floats(((quadrant + 1u) & 2u) << 30)};
  if (any(abs(x) > kLargestFastAngle)) [[unlikely]] {
    return sin_cos_of_huge(x, result);
  }
  return result;
}

}  // namespace atb
