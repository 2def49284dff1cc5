// Panels of codes. Their factors are multiplied out first, so that a tile meets only fp32 scales and offsets.
#pragma once

#include "matmul/operands.h"
#include "tiling/Decoding.h"

namespace atb {

struct CodedWeight {
  const std::byte* data;
  Format format;
  const Decoding& decoding;
  int64_t panels, depth;

  // Panel `index`, for n values from k on. `buffer` has room for two lines of floats to each span of its steps.
  // It asks memory for the same factors of the next panel, unless the caller `fetches` those.
  Panel panel(int64_t index, int64_t k, int64_t n, float* buffer, bool fetches = false) const;

  // As much of the next panel's factors as those values are of the depth.
  Fetch next_factors(int64_t index, int64_t k, int64_t n) const;
};

}  // namespace atb
