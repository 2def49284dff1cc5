// The norms, as two numbers for a row: its result is (x - mean) * rstd.
#pragma once

#include <cmath>

#include "common/lanes.h"
#include "tiling/NormKind.h"

namespace atb {

struct Statistics {
  float mean, rstd;
};

// `values` gives the row, once, and leaves it in x.
template <class T, class Formula>
ATB_INLINE Statistics statistics(NormKind kind, const T* x, int64_t n, float eps, Formula values) {
  if (kind != NormKind::LAYER) {
    const float squares = sum(n, [=](auto at) ATB_FORMULA {
      const Vec value = values(at);
      return value * value;
    });
    return {0.f, 1 / (kind == NormKind::L2 ? std::max(std::sqrt(squares), eps) : std::sqrt(squares / n + eps))};
  }
  // In a row of equal values, the rounding of a first mean is all that would be left, and the norm would magnify it.
  const float rough = sum(n, values) / n;
  const float mean = rough + sum(n, [=](auto at) ATB_FORMULA { return at(x) - rough; }) / n;
  const float squares = sum(n, [=](auto at) ATB_FORMULA {
    const Vec centred = at(x) - mean;
    return centred * centred;
  });
  return {mean, 1 / std::sqrt(squares / n + eps)};
}

template <class T>
ATB_INLINE Statistics statistics(NormKind kind, const T* x, int64_t n, float eps) {
  return statistics(kind, x, n, eps, [=](auto at) ATB_FORMULA { return at(x); });
}

// Calls `body` with the formula of the result, normed(x, statistics, at). The weight and the bias may be null.
template <class Body>
ATB_INLINE void with_norm(NormKind kind, const float* weight, const float* bias, Body body) {
  if (kind == NormKind::RMS && weight && !bias) {
    return body([=](Vec x, const Statistics& stats, auto at) ATB_FORMULA { return x * stats.rstd * at(weight); });
  }
  body([=](Vec x, const Statistics& stats, auto at) ATB_FORMULA {
    Vec y = (x - stats.mean) * stats.rstd;
    if (weight) y *= at(weight);
    return bias ? y + at(bias) : y;
  });
}

}  // namespace atb
