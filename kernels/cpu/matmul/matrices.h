// The primitives of a matrix unit, which has eight registers of up to 16 rows of 64 bytes: their plain twins, and AMX.
#pragma once

#include "matmul/plain.h"

namespace atb {

inline constexpr int64_t kMatrixRows = 16, kMatrixRowBytes = 64;

// Registers from this one on hold weights, and have all their rows. The others have the height that is asked for.
inline constexpr int kFirstWeights = 6;

class PlainMatrices {
  using L = Plain<16, 32>;

 public:
  explicit PlainMatrices(int64_t height) : height_(height) {}

  template <int kTo>
  void clear() {
    for (L::Words& row : registers_[kTo]) row = L::Words{};
  }
  template <int kTo, bool kKeep = true>
  void load(const void* p, int64_t stride) {
    for (int64_t r = 0; r < (kTo < kFirstWeights ? height_ : kMatrixRows); ++r) {
      registers_[kTo][r] = L::load(static_cast<const std::byte*>(p) + r * stride);
    }
  }
  template <int kFrom>
  void store(void* p, int64_t stride) {
    for (int64_t r = 0; r < height_; ++r) L::store(static_cast<std::byte*>(p) + r * stride, registers_[kFrom][r]);
  }
  template <int kSums, int kX, int kW>
  void add_bf16_pairs() {
    add_bf16_pairs(registers_[kSums], registers_[kX], registers_[kW]);
  }

 private:
  __attribute__((noinline)) void add_bf16_pairs(L::Words* sums, const L::Words* x, const L::Words* w) const {
    for (int64_t r = 0; r < height_; ++r) {
      L::Floats sum{};
      for (int k = 0; k < kMatrixRows; ++k) L::add_bf16_pairs(sum, L::Words{} + x[r][k], w[k]);
      sums[r] = L::Words(L::Floats(sums[r]) + sum);
    }
  }

  int64_t height_;
  L::Words registers_[8][kMatrixRows];
};

#if defined(__AVX512F__)

// AMX.
struct NativeMatrices {
  // Other libraries set the shapes too, so the core is asked. That takes a fifteenth as long as setting them.
  explicit NativeMatrices(int64_t height) {
    struct alignas(64) Shapes {
      uint64_t palette[2], row_bytes[4], rows[2];
    } now;
    constexpr uint64_t kWide = kMatrixRowBytes * 0x0001000100010001, kEach = 0x0101010101010101;
    constexpr uint64_t kWeights = ~0ull << 8 * kFirstWeights;
    const uint64_t rows = (height * kEach & ~kWeights) | (kMatrixRows * kEach & kWeights);
    asm volatile("sttilecfg %0" : "=m"(now));
    if (now.rows[0] == rows && now.row_bytes[0] == kWide && now.row_bytes[1] == kWide) return;
    const Shapes wanted{{1}, {kWide, kWide}, {rows}};
    asm volatile("ldtilecfg %0" ::"m"(wanted));
  }

  template <int kTo>
  static ATB_INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTo));
  }
  // Rows that are not to be kept pass through L1 without pushing others out.
  template <int kTo, bool kKeep = true>
  static ATB_INLINE void load(const void* p, int64_t stride) {
    if constexpr (kKeep) {
      asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(p), "r"(stride), "i"(kTo) : "memory");
    } else {
      asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(p), "r"(stride), "i"(kTo) : "memory");
    }
  }
  template <int kFrom>
  static ATB_INLINE void store(void* p, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(p), "r"(stride), "i"(kFrom) : "memory");
  }
  template <int kSums, int kX, int kW>
  static ATB_INLINE void add_bf16_pairs() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kX), "i"(kW));
  }
};

#else
using NativeMatrices = void;
#endif

}  // namespace atb
