// The primitives on Arm. The dot products are inline assembly, so that one library serves every processor: each is
// reached only through the row of a processor that has it.
#pragma once

#include <arm_neon.h>

#include "matmul/plain.h"

namespace atb {

#define ATB_PRODUCT(instruction, parts)                                                            \
  asm volatile(".arch armv8.2-a+dotprod+i8mm+bf16\n" instruction " %0.4s, %1." parts ", %2." parts \
               : "+w"(sum)                                                                         \
               : "w"(x), "w"(w))

struct Native : Plain<4, 32> {
  static constexpr bool kHasBf16 = true, kHasDots = true;

  static ATB_INLINE Floats load_f16(const void* p) { return vcvt_f32_f16(load<float16x4_t>(p)); }

  static ATB_INLINE Bytes look_up(Bytes table, Bytes nibbles) { return vqtbl1q_u8(table, nibbles); }

  static ATB_INLINE void add_floats(Floats& sum, Floats x, Floats w) { ATB_PRODUCT("fmla", "4s"); }
  static ATB_INLINE void add_bf16_pairs(Floats& sum, Words x, Words w) { ATB_PRODUCT("bfdot", "8h"); }
  static ATB_INLINE void add_pairs(Words& sum, Words x, Words w) {
    const int16x8_t a = int16x8_t(x), b = int16x8_t(w);
    const int32x4_t products = vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
    asm volatile("add %0.4s, %0.4s, %1.4s" : "+w"(sum) : "w"(products));
  }
  static ATB_INLINE void add_quads(Words& sum, Words x, Words w) { ATB_PRODUCT("sdot", "16b"); }
  // Two rows by two columns, each of eight int8 values. Its twin is `add_quads`, which gives the same sums.
  static ATB_INLINE void add_matrices(Words& sum, Words x, Words w) { ATB_PRODUCT("smmla", "16b"); }
};

#undef ATB_PRODUCT

}  // namespace atb
