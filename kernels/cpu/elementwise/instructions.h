// What each opcode computes. Element-wise chains and a product's epilogue run the same instructions.
#pragma once

#include "common/row.h"
#include "tiling/Instruction.h"

namespace atb {

// Writes n results. Each of the registers that the instruction names holds n values.
void execute(const Instruction& instruction, float* out, const float* const* registers, int64_t n);
void execute(const Instruction& instruction, int64_t* out, const int64_t* const* registers, int64_t n);

}  // namespace atb
