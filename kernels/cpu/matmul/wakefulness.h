// Keeps a matrix unit awake between products that are far apart.
#pragma once

#include "matmul/matrices.h"
#include "matmul/operands.h"

namespace atb {

// AMX goes to sleep when it has been idle for about 0.3 us, and takes as long to wake. That is longer than the products
// of a few rows take, so those keep it awake with one whose result nobody reads.
class Wakefulness {
 public:
  // Before products of so many rows.
  template <class Unit = NativeMatrices>
  void expect(const Multiplier& multiplier, int64_t rows) {
    if constexpr (!std::is_void_v<Unit>) {
      needed_ = multiplier.dot == Dot::BFLOAT16_MATRIX && !multiplier.plain && rows <= kMatrixRows;
      if (needed_) Unit{rows, kMatrixRowBytes};
    }
  }

  template <class Unit = NativeMatrices>
  ATB_INLINE void nudge() const {
    if constexpr (!std::is_void_v<Unit>) {
      if (needed_) Unit::template add_bf16_pairs<2, 5, 7>();
    }
  }

 private:
  bool needed_ = false;
};

}  // namespace atb
