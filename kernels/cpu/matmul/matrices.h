// The primitives of a matrix unit, which has eight registers of up to 16 rows of 64 bytes: their plain twins, and AMX.
#pragma once

#include "matmul/plain.h"

namespace atb {

inline constexpr int64_t kMatrixRows = 16, kMatrixRowBytes = 64;

// Registers 0 to 3 hold sums, and 4 and 5 activations, of the height and the width that are asked for. 6 and 7 hold
// weights, with a row for each four bytes of that width.
inline constexpr int kFirstActivations = 4, kFirstWeights = 6;

class PlainMatrices {
  using L = Plain<16, 32>;

 public:
  PlainMatrices(int64_t height, int64_t width) : height_(height), width_(width) {}

  template <int kTo>
  void clear() {
    for (L::Words& row : registers_[kTo]) row = L::Words{};
  }
  template <int kTo, bool kKeep = true>
  void load(const void* p, int64_t stride) {
    for (int64_t r = 0; r < (kTo < kFirstWeights ? height_ : width_ / 4); ++r) {
      const int64_t bytes = kTo >= kFirstActivations && kTo < kFirstWeights ? width_ : kMatrixRowBytes;
      std::memcpy(&registers_[kTo][r], static_cast<const std::byte*>(p) + r * stride, bytes);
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
  template <int kSums, int kX, int kW>
  void add_quads() {
    add_quads(registers_[kSums], registers_[kX], registers_[kW]);
  }

 private:
  __attribute__((noinline)) void add_quads(L::Words* sums, const L::Words* x, const L::Words* w) const {
    for (int64_t r = 0; r < height_; ++r) {
      for (int k = 0; k < width_ / 4; ++k) L::add_quads(sums[r], L::Words{} + x[r][k], w[k]);
    }
  }
  __attribute__((noinline)) void add_bf16_pairs(L::Words* sums, const L::Words* x, const L::Words* w) const {
    for (int64_t r = 0; r < height_; ++r) {
      L::Floats sum{};
      for (int k = 0; k < width_ / 4; ++k) L::add_bf16_pairs(sum, L::Words{} + x[r][k], w[k]);
      sums[r] = L::Words(L::Floats(sums[r]) + sum);
    }
  }

  int64_t height_, width_;
  L::Words registers_[8][kMatrixRows];
};

#if defined(__AVX512F__)

// AMX.
struct NativeMatrices {
  // Other libraries set the shapes too, so the core is asked. That takes a fifteenth as long as setting them.
  NativeMatrices(int64_t height, int64_t width) {
    struct alignas(64) Shapes {
      uint64_t palette[2], row_bytes[4], rows[2];
    } now;
    constexpr uint64_t kWide = kMatrixRowBytes * 0x0001000100010001, kEach = 0x0101010101010101;
    constexpr uint64_t kWeights = ~0ull << 8 * kFirstWeights;
    const uint64_t rows = (height * kEach & ~kWeights) | (width / 4 * kEach & kWeights);
    const uint64_t operands = kWide << 32 | width * 0x00010001;
    asm volatile("sttilecfg %0" : "=m"(now));
    if (now.rows[0] == rows && now.row_bytes[0] == kWide && now.row_bytes[1] == operands) return;
    const Shapes wanted{{1}, {kWide, operands}, {rows}};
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
  template <int kSums, int kX, int kW>
  static ATB_INLINE void add_quads() {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kX), "i"(kW));
  }
};

#else
using NativeMatrices = void;
#endif

}  // namespace atb
