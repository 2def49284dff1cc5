// A head of an int8 cache that needs no calibration: its bytes, and then the fp32 scale that they stand to be
// multiplied by.
#pragma once

#include "common/row.h"

namespace atb {

// The head need not be aligned.
inline float scale_of(const std::byte* head, int64_t width) {
  float scale;
  std::memcpy(&scale, head + width, sizeof scale);
  return scale;
}

inline void write_scaled(Row head, const float* values, int64_t width) {
  Magnitudes magnitudes;
  for_lanes(width, [&](auto at) ATB_FORMULA { magnitudes.add(at(values)); });
  const float scale = magnitudes.largest() / 127;
  write(head.as<int8_t>(), width, [=](auto at) ATB_FORMULA { return at(values) / scale; });
  std::memcpy(head.data + width, &scale, sizeof scale);
}

// Floats on their way into an int8 cache get a scale.
inline void cache_head(Row head, Row values, int64_t width, float* buffer) {
  if (head.dtype != DType::INT8 || !is_float(values.dtype)) return convert(head, values, width, buffer);
  write_scaled(head, widen(values, width, buffer), width);
}

}  // namespace atb
