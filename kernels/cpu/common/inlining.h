// What keeps a kernel's small functions, formulas and fixed loops from costing anything.
#pragma once

#define ATB_INLINE inline __attribute__((always_inline))
// Marks a formula, so that it is compiled into its loop.
#define ATB_FORMULA __attribute__((always_inline))
#define ATB_UNROLL _Pragma("GCC unroll 16")
