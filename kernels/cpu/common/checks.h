// Checks of index values that several kernels share.
#pragma once

#include "common/kernel.h"

namespace atb {

// Every value of a tensor of rank 1 or 2 lies in [0, limit).
inline Fault check_indices(const char* name, Tensor indices, int64_t limit) {
  const int64_t columns = indices.rank() == 2 ? indices.size(1) : 1;
  for (int64_t i = 0; i < indices.size(0); ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      const int64_t value = indices.integer(i, j);
      if (value < 0 || value >= limit) return {name, i * columns + j, value, "an index in [0, {})", limit};
    }
  }
  return {};
}

// Lengths are not negative, and sum to at most `total`.
inline Fault check_lengths(const char* name, Tensor lengths, int64_t total) {
  for (int64_t i = 0, left = total; i < lengths.size(0); ++i) {
    const int64_t length = lengths.integer(i);
    if (length < 0 || length > left) return {name, i, length, "a length from 0 to the {} tokens left", left};
    left -= length;
  }
  return {};
}

// Running totals never fall, and stay within `total`.
inline Fault check_ends(const char* name, Tensor ends, int64_t total) {
  for (int64_t i = 0, previous = 0; i < ends.size(0); previous = ends.integer(i++)) {
    const int64_t end = ends.integer(i);
    if (end < previous || end > total) return {name, i, end, "running totals of at most {}", total};
  }
  return {};
}

// Slots lie within the cache, and no two tokens race for one. Negative slots are skipped.
// `sorted` has room for every slot.
inline Fault check_slots(Tensor slots, Tensor cache, int64_t* sorted) {
  const int64_t tokens = slots.size(0), limit = cache.size(0) * cache.size(1);
  int64_t* end = sorted;
  for (int64_t t = 0; t < tokens; ++t) {
    const int64_t slot = slots.integer(t);
    if (slot >= limit) return {"slots", t, slot, "a slot below {}, or -1 to skip", limit};
    if (slot >= 0) *end++ = slot;
  }
  std::sort(sorted, end);
  const int64_t* repeated = std::adjacent_find(sorted, end);
  if (repeated == end) return {};
  int64_t t = tokens - 1;
  while (slots.integer(t) != *repeated) --t;
  return {"slots", t, *repeated, "a slot that no other token has"};
}

}  // namespace atb
