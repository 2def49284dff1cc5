// The rotary embedding of some heads.
#pragma once

#include "common/row.h"

namespace atb {

struct Rotation {
  const float* cos;
  const float* sin;
  int64_t stride;  // of the tables, from one head to the next
  int64_t width;   // values past it are not rotated
  int64_t chunk;   // each pair of chunks (a, b) turns to (-b, a)
};

// out = x * cos + turn(x) * sin, over heads of n values. x(head, at) gives them.
template <class T, class Formula>
ATB_INLINE void rotate(Strided<T> out, int64_t n, Rotation rotation, Formula x) {
  const auto [cos, sin, stride, width, chunk] = rotation;
  if (chunk == 1) {
    write_rows(out, width, [=](int64_t h, auto at) ATB_FORMULA {
      const Vec pairs = x(h, at);
      return std::array{fma(turn_pairs(pairs), at(sin + h * stride), pairs * at(cos + h * stride))};
    });
  } else {
    for (int64_t a = 0, b = chunk; a < width; a += 2 * chunk, b += 2 * chunk) {
      const auto halves = [=](int64_t h, auto at) ATB_FORMULA {
        const float *const c = cos + h * stride, *const s = sin + h * stride;
        const Vec first = x(h, at + a), second = x(h, at + b);
        return std::array{fnma(second, at(s + a), first * at(c + a)), fma(first, at(s + b), second * at(c + b))};
      };
      write_rows(out + a, chunk, halves, chunk);
    }
  }
  for (int64_t h = 0; h < out.count && width < n; ++h) {
    for_lanes(n - width, [=](auto at) ATB_FORMULA { at.put(out[h] + width, x(h, at + width)); });
  }
}

}  // namespace atb
