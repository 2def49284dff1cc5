// Each dot product, as a register tile sees it: kDepth values of the reduction at a time, for kRows rows.
#pragma once

#include "matmul/operands.h"
#include "matmul/plain.h"

namespace atb {

// kBits are those of an integer weight.
template <Dot kDot, class L, int kBits = 8>
struct DotProduct;

// One row at a time, whose values for a lane are broadcast to all lanes.
template <class L, class Value_>
struct ByRow {
  using Value = Value_;
  static constexpr int kRows = 1, kDepth = 4 / sizeof(Value);
  static ATB_INLINE L::Words left(const std::byte* row, int64_t) { return L::broadcast(row); }
};

template <class L, int kBits>
struct DotProduct<Dot::FLOAT32, L, kBits> : ByRow<L, float> {
  using Sum = L::Floats;
  static ATB_INLINE Sum right(const auto& step, int k) { return step.floats(k); }
  static ATB_INLINE void add(Sum& sum, L::Words x, Sum w) { L::add_floats(sum, Sum(x), w); }
};

template <class L, int kBits>
struct DotProduct<Dot::BFLOAT16, L, kBits> : ByRow<L, uint16_t> {
  using Sum = L::Floats;
  static ATB_INLINE L::Words right(const auto& step, int k) { return step.bf16_pairs(k); }
  static ATB_INLINE void add(Sum& sum, L::Words x, L::Words w) { L::add_bf16_pairs(sum, x, w); }
};

template <class L, class Value>
struct Integers : ByRow<L, Value> {
  using Sum = L::Words;
  static ATB_INLINE Sum start(const int32_t&) { return Sum{}; }
  static ATB_INLINE L::Words of_row(Sum sum, int, const int32_t&) { return sum; }
};

template <class L, int kBits>
struct DotProduct<Dot::INT16, L, kBits> : Integers<L, int16_t> {
  static ATB_INLINE L::Words right(const auto& step, int k) { return step.int16_pairs(k); }
  static ATB_INLINE void add(L::Words& sum, L::Words x, L::Words w) { L::add_pairs(sum, x, w); }
};

template <class L, int kBits>
struct DotProduct<Dot::INT16_FUSED, L, kBits> : DotProduct<Dot::INT16, L> {
  static ATB_INLINE void add(L::Words& sum, L::Words x, L::Words w) { L::add_pairs_at_once(sum, x, w); }
};

// Where weights must be unsigned, they gain half of their range, and the sums start that much lower.
template <class L, int kBits>
struct DotProduct<Dot::INT8, L, kBits> : Integers<L, int8_t> {
  using Words = L::Words;
  static ATB_INLINE Words start(const int32_t& deficit) {
    return L::kUnsignedBytes ? L::broadcast(&deficit) << (kBits - 1) : Words{};
  }
  static ATB_INLINE Words right(const auto& step, int k) {
    return L::kUnsignedBytes ? step.unsigned_quads(k) : step.int8_quads(k);
  }
  static ATB_INLINE void add(Words& sum, Words x, Words w) { L::add_quads(sum, x, w); }
};

// The same sums without a dot product of bytes.
template <class L, int kBits>
struct DotProduct<Dot::INT8_PAIRS, L, kBits> : Integers<L, int8_t> {
  using Words = L::Words;
  static ATB_INLINE Words right(const auto& step, int k) { return step.int8_quads(k); }
  static ATB_INLINE void add(Words& sum, Words x, Words w) {
    L::add_pairs(sum, L::even_bytes(x), L::even_bytes(w)), L::add_pairs(sum, L::odd_bytes(x), L::odd_bytes(w));
  }
};

// Pairs of products are summed in int16. That has room for a whole group of 4-bit weights, and for one pair of 7 bits.
// Weights of 8 bits give their signs to the activations.
template <class L, int kBits>
  requires(L::kBytePairs)
struct DotProduct<Dot::INT8_PAIRS, L, kBits> : ByRow<L, int8_t> {
  using Words = L::Words;
  static constexpr int kRoom = 4 << std::max(7 - kBits, 0);  // in values
  struct Sum {
    Words shorts, whole;
  };

  static ATB_INLINE Sum start(const int32_t&) { return {Words{}, Words{}}; }
  static ATB_INLINE Words right(const auto& step, int k) {
    return kBits < 8 ? step.unsigned_quads(k) : step.int8_quads(k);
  }
  static ATB_INLINE void add(Sum& sum, Words x, Words w) {
    L::add_shorts(sum.shorts, kBits < 8 ? L::byte_pairs(w, x) : L::byte_pairs(L::magnitudes(w), L::times_signs(x, w)));
  }
  static ATB_INLINE void carry(Sum& sum) {
    L::add_words(sum.whole, L::short_pairs(std::exchange(sum.shorts, Words{}), Words{} + 0x00010001));
  }
  static ATB_INLINE Words of_row(Sum sum, int, const int32_t& deficit) {
    return kBits < 8 ? sum.whole + (L::broadcast(&deficit) << (kBits - 1)) : sum.whole;
  }
};

// For four lanes. A vector holds two rows by two columns, so two vectors serve the four columns of two rows.
template <class L, int kBits>
struct DotProduct<Dot::INT8_MATRIX, L, kBits> {
  using Value = int8_t;
  using Words = L::Words;
  using Halves = Packed<uint64_t, L::kBytes>;
  static constexpr int kRows = 2, kDepth = 8;
  struct Sum {
    Words first, second;
  };

  static ATB_INLINE Sum start(const int32_t&) { return {Words{}, Words{}}; }
  static ATB_INLINE Words left(const std::byte* row, int64_t to_next) {
    return Words(Halves{L::template load<uint64_t>(row), L::template load<uint64_t>(row + to_next)});
  }
  static ATB_INLINE Sum right(const auto& step, int k) {
    const Words early = step.int8_quads(k), late = step.int8_quads(k + 4);
    return {__builtin_shufflevector(early, late, 0, 4, 1, 5), __builtin_shufflevector(early, late, 2, 6, 3, 7)};
  }
  static ATB_INLINE void add(Sum& sum, Words x, Sum w) {
    L::add_matrices(sum.first, x, w.first), L::add_matrices(sum.second, x, w.second);
  }
  static ATB_INLINE Words of_row(Sum sum, int row, const int32_t&) {
    return Words(Halves{Halves(sum.first)[row], Halves(sum.second)[row]});
  }
};

}  // namespace atb
