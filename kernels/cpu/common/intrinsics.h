// Vector types, and the few operations that xsimd lacks. Outside matmul/, no other file names an instruction set.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <xsimd/xsimd.hpp>

#include "common/inlining.h"

// On NEON, xsimd estimates quotients and roots, which goes wrong at infinity and below the normal range, and it
// rounds fnma twice, which spoils the reduction of an angle.
#if defined(__aarch64__)
namespace xsimd::kernel {
template <>
inline batch<float> div(const batch<float>& a, const batch<float>& b, requires_arch<neon>) noexcept {
  return vdivq_f32(a, b);
}
template <>
inline batch<float> sqrt(const batch<float>& a, requires_arch<neon>) noexcept {
  return vsqrtq_f32(a);
}
template <>
inline batch<float> fnma(const batch<float>& a, const batch<float>& b, const batch<float>& c,
                         requires_arch<common>) noexcept {
  return vfmsq_f32(c, a, b);
}
}  // namespace xsimd::kernel
#endif

namespace atb {

using Vec = xsimd::batch<float>;
using Bits = xsimd::batch<uint32_t>;
using Ints = xsimd::batch<int32_t>;

inline constexpr int64_t kLanes = Vec::size;

struct bf16 {
  uint16_t bits;
};

struct f16 {
  uint16_t bits;
};

ATB_INLINE Bits as_bits(Vec v) { return xsimd::bitwise_cast<uint32_t>(v); }
ATB_INLINE Vec as_floats(Bits b) { return xsimd::bitwise_cast<float>(b); }

// Each instruction set defines:
//   load_halves, store_halves   16-bit values to and from the low halves of the lanes
//   store_shorts, store_bytes   lanes, already within range, as int16 or int8
//   load and store for f16
#if defined(__AVX512F__)

inline constexpr bool kHasFma = true;

ATB_INLINE __m256i load_256(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }
ATB_INLINE void store_256(void* p, __m256i v) { _mm256_storeu_si256(static_cast<__m256i*>(p), v); }

ATB_INLINE Bits load_halves(const void* p) { return _mm512_cvtepu16_epi32(load_256(p)); }
ATB_INLINE void store_halves(void* p, Bits b) { store_256(p, _mm512_cvtepi32_epi16(b)); }
ATB_INLINE void store_shorts(void* p, Ints v) { store_256(p, _mm512_cvtepi32_epi16(v)); }
ATB_INLINE void store_bytes(void* p, Ints v) { _mm_storeu_si128(static_cast<__m128i*>(p), _mm512_cvtepi32_epi8(v)); }
ATB_INLINE Vec load(const f16* p) { return _mm512_cvtph_ps(load_256(p)); }
ATB_INLINE void store(f16* p, Vec v) { store_256(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

#elif defined(__AVX2__)

inline constexpr bool kHasFma = true;

ATB_INLINE __m128i load_128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
ATB_INLINE void store_128(void* p, __m128i v) { _mm_storeu_si128(static_cast<__m128i*>(p), v); }

ATB_INLINE Bits load_halves(const void* p) { return _mm256_cvtepu16_epi32(load_128(p)); }
ATB_INLINE void store_halves(void* p, Bits b) {
  store_128(p, _mm_packus_epi32(_mm256_castsi256_si128(b), _mm256_extracti128_si256(b, 1)));
}
ATB_INLINE void store_shorts(void* p, Ints v) {
  store_128(p, _mm_packs_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1)));
}
ATB_INLINE void store_bytes(void* p, Ints v) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
  _mm_storel_epi64(static_cast<__m128i*>(p), _mm_packs_epi16(shorts, shorts));
}
ATB_INLINE Vec load(const f16* p) { return _mm256_cvtph_ps(load_128(p)); }
ATB_INLINE void store(f16* p, Vec v) { store_128(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

#elif defined(__aarch64__)

inline constexpr bool kHasFma = true;

ATB_INLINE Bits load_halves(const void* p) { return vmovl_u16(vld1_u16(static_cast<const uint16_t*>(p))); }
ATB_INLINE void store_halves(void* p, Bits b) { vst1_u16(static_cast<uint16_t*>(p), vmovn_u32(b)); }
ATB_INLINE void store_shorts(void* p, Ints v) { vst1_s16(static_cast<int16_t*>(p), vmovn_s32(v)); }
ATB_INLINE void store_bytes(void* p, Ints v) {
  const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(v), vmovn_s32(v)));
  std::memcpy(p, &bytes, 4);
}
ATB_INLINE Vec load(const f16* p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&p->bits))); }
ATB_INLINE void store(f16* p, Vec v) { vst1_u16(&p->bits, vreinterpret_u16_f16(vcvt_f16_f32(v))); }

#else  // SSE2

inline constexpr bool kHasFma = false;

ATB_INLINE __m128i load_64(const void* p) { return _mm_loadl_epi64(static_cast<const __m128i*>(p)); }

ATB_INLINE Bits load_halves(const void* p) { return _mm_unpacklo_epi16(load_64(p), _mm_setzero_si128()); }
ATB_INLINE void store_shorts(void* p, Ints v) { _mm_storel_epi64(static_cast<__m128i*>(p), _mm_packs_epi32(v, v)); }
ATB_INLINE void store_halves(void* p, Bits b) { store_shorts(p, _mm_srai_epi32(_mm_slli_epi32(b, 16), 16)); }
ATB_INLINE void store_bytes(void* p, Ints v) {
  const __m128i shorts = _mm_packs_epi32(v, v), bytes = _mm_packs_epi16(shorts, shorts);
  std::memcpy(p, &bytes, 4);
}

// Without conversion instructions, fp32 arithmetic moves the exponent and rounds the subnormals.
ATB_INLINE Vec load(const f16* p) {
  const Bits half = load_halves(p);
  const Vec magnitude = as_floats((half & 0x7fffu) << 13) * 0x1p112f;
  const Vec special = as_floats(as_bits(magnitude) | 0x7f800000u);
  return select(magnitude >= 65536.f, special, magnitude) | as_floats((half & 0x8000u) << 16);
}

ATB_INLINE void store(f16* p, Vec v) {
  const Vec magnitude = min(abs(v), Vec(65536.f));
  const Bits bits = as_bits(magnitude);
  const Vec normal = as_floats((bits - (112u << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13);
  const Vec subnormal = as_floats(as_bits(magnitude + 0.5f) & 0x7ffu);
  const Vec half = select(isnan(v), as_floats(0x7e00u), select(magnitude < 0x1p-14f, subnormal, normal));
  store_halves(p, as_bits(half) | ((as_bits(v) >> 16) & 0x8000u));
}

#endif

ATB_INLINE Vec load(const float* p) { return Vec::load_unaligned(p); }
ATB_INLINE void store(float* p, Vec v) { v.store_unaligned(p); }

ATB_INLINE Vec load(const bf16* p) { return as_floats(load_halves(p) << 16); }

// To nearest even, in the high halves. The carry could make a NaN a zero or an infinity, so NaNs are replaced.
ATB_INLINE Bits round_to_bf16(Vec v) {
  const Vec quiet = as_floats(0x7fc00000u);
#if defined(__AVX512F__)
  const Bits bits = as_bits(_mm512_fixupimm_ps(quiet, v, Bits(0x11111100u), 0));
  return _mm512_mask_add_epi32(bits + 0x7fffu, _mm512_test_epi32_mask(bits, Bits(0x10000u)), bits, Bits(0x8000u));
#else
  const Bits bits = as_bits(v);
  return as_bits(select(isnan(v), quiet, as_floats(bits + 0x7fffu + ((bits >> 16) & 1u))));
#endif
}

ATB_INLINE void store(bf16* p, Vec v) { store_halves(p, round_to_bf16(v) >> 16); }

ATB_INLINE Vec load(const int8_t* p) {
  // GCC widens the general form lane by lane.
#if defined(__AVX512F__)
  return to_float(Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)))));
#elif defined(__AVX2__)
  return to_float(Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))));
#else
  typedef int8_t Narrow __attribute__((vector_size(kLanes), aligned(1)));
  typedef int32_t Wide __attribute__((vector_size(4 * kLanes)));
  const Wide values = __builtin_convertvector(*reinterpret_cast<const Narrow*>(p), Wide);
  return to_float(Ints(Ints::register_type(values)));
#endif
}

ATB_INLINE Vec load(const uint8_t* p) {
  const Vec number = load(reinterpret_cast<const int8_t*>(p));
  return select(number < 0.f, number + 256.f, number);
}

// Rounds to nearest even, and saturates. NaN becomes zero.
ATB_INLINE void store(int8_t* p, Vec v) {
  store_bytes(p, nearbyint_as_int(select(isnan(v), Vec(0.f), min(max(v, Vec(-128.f)), Vec(127.f)))));
}

// Up to a vector of values, touching no memory beyond them. AddressSanitizer would not see a masked access.
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
template <class T>
ATB_INLINE Vec load_few(const T* p, int64_t count) {
  const __m512i padded = _mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, count * sizeof(T)), p);
  return load(reinterpret_cast<const T*>(&padded));
}
template <class T>
ATB_INLINE void store_few(T* p, int64_t count, Vec v) {
  __m512i padded{};
  store(reinterpret_cast<T*>(&padded), v);
  _mm512_mask_storeu_epi8(p, _bzhi_u64(~0ull, count * sizeof(T)), padded);
}
#else
template <class T>
__attribute__((noinline)) Vec load_few(const T* p, int64_t count) {
  T padded[kLanes] = {};
  std::memcpy(padded, p, count * sizeof(T));
  return load(padded);
}
template <class T>
__attribute__((noinline)) void store_few(T* p, int64_t count, Vec v) {
  T padded[kLanes];
  store(padded, v);
  std::memcpy(p, padded, count * sizeof(T));
}
#endif

template <class T>
ATB_INLINE void store_two(T* p, Vec first, Vec second) {
  store(p, first);
  store(p + kLanes, second);
}

#if defined(__AVX512F__)
ATB_INLINE void store_two(bf16* p, Vec first, Vec second) {
  const Bits pairs = Bits(_mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0));
  const Bits odd_halves = pairs * 0x40004u + 0x30001u;
  _mm512_storeu_si512(p, _mm512_permutex2var_epi16(round_to_bf16(first), odd_halves, round_to_bf16(second)));
}
#elif defined(__AVX2__)
ATB_INLINE void store_two(bf16* p, Vec first, Vec second) {
  const __m256i packed = _mm256_packus_epi32(round_to_bf16(first) >> 16, round_to_bf16(second) >> 16);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm256_permute4x64_epi64(packed, 0xd8));
}
#endif

// Adding this leaves the nearest integer in the low bits of the sum.
inline constexpr float kRoundingShift = 0x1.8p23f;

// 2^x as whole * 2^rest, with the rest within a half of zero. `whole` becomes zero or infinity where it should.
struct Power {
  Vec whole, rest;
};

ATB_INLINE Power split_power(Vec x) {
#if defined(__AVX512F__)
  constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  const Vec rest = _mm512_reduce_ps(x, kNearest);
  const __mmask16 normal = _mm512_cmp_ps_mask(x, Vec(-125.f), _CMP_NLT_UQ);  // Intel's cores are slow below that
  return {_mm512_maskz_scalef_ps(normal, Vec(1.f), x - rest), rest};
#else
#if defined(__AVX2__)
  const Vec bounded = _mm256_max_ps(Vec(-127.f), _mm256_min_ps(Vec(128.f), x));  // these keep a NaN that comes second
#else
  const Vec bounded = select(x < -127.f, Vec(-127.f), select(x > 128.f, Vec(128.f), x));
#endif
  const Vec shifted = bounded + (kRoundingShift + 127);
  return {as_floats(as_bits(shifted) << 23), bounded - (shifted - (kRoundingShift + 127))};
#endif
}

// xsimd's own goes through memory on AVX-512.
ATB_INLINE void transpose(Vec (&rows)[kLanes]) {
#if defined(__AVX512F__)
  Vec other[kLanes];
  ATB_UNROLL for (int i = 0; i < 16; i += 2) {
    other[i] = _mm512_unpacklo_ps(rows[i], rows[i + 1]), other[i + 1] = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
  }
  ATB_UNROLL for (int i = 0; i < 8; ++i) {
    const int from = i / 2 * 4 + i % 2;
    rows[2 * i] = _mm512_shuffle_ps(other[from], other[from + 2], 0x44);
    rows[2 * i + 1] = _mm512_shuffle_ps(other[from], other[from + 2], 0xee);
  }
  ATB_UNROLL for (int i = 0; i < 8; ++i) {
    const int from = i / 4 * 8 + i % 4;
    other[from] = _mm512_shuffle_f32x4(rows[from], rows[from + 4], 0x88);
    other[from + 4] = _mm512_shuffle_f32x4(rows[from], rows[from + 4], 0xdd);
  }
  ATB_UNROLL for (int i = 0; i < 8; ++i) {
    rows[i] = _mm512_shuffle_f32x4(other[i], other[i + 8], 0x88);
    rows[i + 8] = _mm512_shuffle_f32x4(other[i], other[i + 8], 0xdd);
  }
#else
  xsimd::transpose(rows, rows + kLanes);
#endif
}

// xsimd's own takes four instructions on AVX2.
ATB_INLINE Vec pick_lanes(Vec v, Bits lanes) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_permutevar8x32_ps(v, lanes);
#else
  return swizzle(v, lanes);
#endif
}

}  // namespace atb
