// The norms, as two numbers for a row: its result is (x - mean) * rstd.
#pragma once

#include <cmath>

#include "common/lanes.h"
#include "tiling/NormKind.h"

namespace atb {

struct Statistics {
  float mean, rstd;
};

ATB_INLINE Statistics statistics(NormKind kind, const float* x, int64_t n, float eps) {
  const float mean = kind == NormKind::LAYER ? sum(n, [=](auto at) ATB_FORMULA { return at(x); }) / n : 0.f;
  const float squares = sum(n, [=](auto at) ATB_FORMULA {
    const Vec centred = at(x) - mean;
    return centred * centred;
  });
  if (kind == NormKind::L2) return {0.f, 1 / std::max(std::sqrt(squares), eps)};
  return {mean, 1 / std::sqrt(squares / n + eps)};
}

// `out` is a pointer or a Row. The weight and the bias may be null.
ATB_INLINE void normalize(auto out, const float* x, int64_t n, Statistics stats, const float* weight,
                          const float* bias) {
  write(out, n, [=](auto at) ATB_FORMULA {
    Vec y = (at(x) - stats.mean) * stats.rstd;
    if (weight) y *= at(weight);
    return bias ? y + at(bias) : y;
  });
}

}  // namespace atb
