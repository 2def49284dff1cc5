// The primitives on x86-64.
//
// Products are inline assembly, for two reasons. GCC moves the sums of a tile from register to register around the
// intrinsics, and spills some. And one library serves all processors of its width: an instruction that the
// compiler's flags do not allow is reached only through the row of a processor that has it.
#pragma once

#include <immintrin.h>

#include "matmul/plain.h"

namespace atb {

#if defined(__AVX2__)

#if defined(__AVX512F__)
using Widest = Plain<16, 32>;
#define ATB_INTRINSIC(name) _mm512_##name
#define ATB_VNNI(name) #name
#else
using Widest = Plain<8, 16>;
#define ATB_INTRINSIC(name) _mm256_##name
#define ATB_VNNI(name) "%{vex%} " #name
#endif
#define ATB_PRODUCT(instruction) asm volatile(instruction " %1, %2, %0" : "+v"(sum) : "v"(x), "v"(w))

struct Native : Widest {
  static constexpr bool kUnsignedBytes = true, kBytePairs = true;
  static constexpr bool kHasBf16 = kLanes == 16, kHasDots = true;
  using Whole = Packed<long long, kBytes>;
  using Half = Packed<long long, kBytes / 2>;

  static ATB_INLINE Words reload(const void* p) {
    Words v;
    asm volatile("vmovups %1, %0" : "=v"(v) : "m"(*static_cast<const std::byte(*)[kBytes]>(p)));
    return v;
  }
  static ATB_INLINE Words load_bytes(const void* p) {
    return Words(ATB_INTRINSIC(cvtepu8_epi32)(kLanes == 8 ? _mm_loadu_si64(p) : load<__m128i>(p)));
  }
  static ATB_INLINE Words load_halves(const void* p) { return Words(ATB_INTRINSIC(cvtepu16_epi32)(load<Half>(p))); }
  static ATB_INLINE Floats load_f16(const void* p) { return ATB_INTRINSIC(cvtph_ps)(load<Half>(p)); }
  static ATB_INLINE Words even_bytes(Words quads) {
    return Words(ATB_INTRINSIC(maddubs_epi16)(Whole(Shorts{} + 1), Whole(quads)));
  }
  static ATB_INLINE Bytes look_up(Bytes table, Bytes nibbles) {
    return Bytes(ATB_INTRINSIC(shuffle_epi8)(Whole(table), Whole(nibbles)));
  }

  static ATB_INLINE void add_floats(Floats& sum, Floats x, Floats w) { ATB_PRODUCT("vfmadd231ps"); }
#if defined(__AVX512F__)
  // Shifts and conversions would all wait for one port. Here the byte, plus 128, becomes the last of 2^23's.
  static ATB_INLINE Floats byte_as_float(Words quads, int i) {
    const Whole places = _mm512_set4_epi32(12 + i, 8 + i, 4 + i, i), big = Whole(Floats{} + 0x1p23f);
    return Floats(_mm512_mask_shuffle_epi8(big, 0x1111111111111111, Whole(quads ^ 0x80808080), places)) - 0x1.0001p23f;
  }
  static ATB_INLINE Words high_halves(Floats low, Floats high) {
    const Whole upper = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
    return Words(_mm512_mask_shuffle_epi8(Whole(high), 0x3333333333333333, Whole(low), upper));
  }
  static ATB_INLINE void add_floats_at(Floats& sum, const void* x, Floats w) {
    asm volatile("vfmadd231ps %1%{1to16%}, %2, %0" : "+v"(sum) : "m"(*static_cast<const float*>(x)), "v"(w));
  }
#endif
  static ATB_INLINE void add_bf16_pairs(Floats& sum, Words x, Words w) { ATB_PRODUCT("vdpbf16ps"); }
  static ATB_INLINE Words short_pairs(Words x, Words w) { return Words(ATB_INTRINSIC(madd_epi16)(Whole(x), Whole(w))); }
  static ATB_INLINE void add_pairs(Words& sum, Words x, Words w) {
    asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(short_pairs(x, w)));
  }
  static ATB_INLINE void add_pairs_at_once(Words& sum, Words x, Words w) { ATB_PRODUCT(ATB_VNNI(vpdpwssd)); }
  // Of unsigned by signed bytes, as int16, which saturates.
  static ATB_INLINE Words byte_pairs(Words w, Words x) {
    return Words(ATB_INTRINSIC(maddubs_epi16)(Whole(w), Whole(x)));
  }
  // These two are not instructions of ours, so that adding to zero costs none. The order is kept all the same.
  static ATB_INLINE void add_words(Words& sum, Words words) {
    sum += words;
    asm volatile("" : "+v"(sum));
  }
  static ATB_INLINE void add_shorts(Words& sum, Words shorts) {
    sum = Words(Packed<uint16_t, kBytes>(sum) + Packed<uint16_t, kBytes>(shorts));
    asm volatile("" : "+v"(sum));
  }
  static ATB_INLINE Words magnitudes(Words bytes) { return Words(ATB_INTRINSIC(abs_epi8)(Whole(bytes))); }
  static ATB_INLINE Words times_signs(Words bytes, Words signs) {
#if defined(__AVX512F__)
    return Words(_mm512_mask_sub_epi8(Whole(bytes), _mm512_movepi8_mask(Whole(signs)), Whole{}, Whole(bytes)));
#else
    return Words(_mm256_sign_epi8(Whole(bytes), Whole(signs)));
#endif
  }
  static ATB_INLINE void add_quads(Words& sum, Words x, Words w) { ATB_PRODUCT(ATB_VNNI(vpdpbusd)); }
};

#undef ATB_INTRINSIC
#undef ATB_PRODUCT
#undef ATB_VNNI

#else  // SSE2

struct Native : Plain<4, 16> {
  static constexpr bool kHasBf16 = false, kHasDots = false;

  static ATB_INLINE void add_pairs(Words& sum, Words x, Words w) {
    sum += Words(_mm_madd_epi16(__m128i(x), __m128i(w)));
  }
};

#endif

}  // namespace atb
