// Cheap evidence that weights have changed behind torch's back.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

namespace atb {

// Each step is a bijection, so a change in one word always shows.
struct Fingerprint {
  uint64_t value = 0;

  void add(uint64_t word) { value = (((value << 23) | (value >> 41)) ^ word) * 0x9e3779b97f4a7c15; }
};

// A few short stretches of each range of memory. Multiples of the golden ratio fall into no row's or head's rhythm.
class Samples {
 public:
  explicit Samples(const std::vector<std::pair<uintptr_t, size_t>>& ranges) {
    for (const auto& [start, bytes] : ranges) {
      const size_t stretches = (bytes + kBytes - 1) / kBytes, count = std::clamp(stretches / 16, size_t(2), kMost);
      for (size_t i = 0; i < std::min(count, stretches); ++i) {
        const size_t part = stretches / std::min(count, stretches);
        const size_t offset = (i * part + size_t(part * (uint16_t((i + 1) * 40503) / 65536.))) * kBytes;
        places_.emplace_back(reinterpret_cast<const void*>(start + offset), std::min(kBytes, bytes - offset));
      }
    }
  }

  uint64_t fingerprint() const {
    Fingerprint result;
    for (size_t i = 0; i < places_.size(); ++i) {
      __builtin_prefetch(places_[std::min(i + kLead, places_.size() - 1)].first);
      uint64_t words[kBytes / 8] = {};
      std::memcpy(words, places_[i].first, places_[i].second);
      for (const uint64_t word : words) result.add(word);
    }
    return result.value;
  }

 private:
  static constexpr size_t kBytes = 32, kMost = 8, kLead = 16;

  std::vector<std::pair<const void*, size_t>> places_;
};

}  // namespace atb
