// The rotary embedding of one head.
#pragma once

#include "common/row.h"

namespace atb {

struct Rotation {
  const float* cos;
  const float* sin;
  int64_t width;  // values past it are not rotated
  int64_t chunk;  // each pair of chunks (a, b) turns to (-b, a)
};

// out = x * cos + turn(x) * sin, over a head of n values.
template <class T>
ATB_INLINE void rotate(T* out, const float* x, int64_t n, Rotation rotation) {
  const auto [cos, sin, width, chunk] = rotation;
  if (chunk == 1) {
    write(out, width, [=](auto at) ATB_FORMULA { return fma(turn_pairs(at(x)), at(sin), at(x) * at(cos)); });
  } else {
    for (int64_t a = 0, b = chunk; a < width; a += 2 * chunk, b += 2 * chunk) {
      for_lanes(chunk, [=](auto at) ATB_FORMULA {
        const Vec first = at(x + a), second = at(x + b);
        at.put(out + a, fnma(second, at(sin + a), first * at(cos + a)));
        at.put(out + b, fma(first, at(sin + b), second * at(cos + b)));
      });
    }
  }
  write(out + width, n - width, [=](auto at) ATB_FORMULA { return at(x + width); });
}

}  // namespace atb
