// The unpacking step of each weight format: from one step of a panel to vectors, with a column in each lane.
//
// A step offers what its values can be read as: floats(k), bf16_pairs(k), int16_pairs(k) or int8_quads(k), where k
// counts values from the start of the step. unsigned_quads(k) are higher than those by half of their range.
#pragma once

#include "matmul/operands.h"
#include "matmul/plain.h"

namespace atb {

template <Format kFormat, class L>
struct Step;

// A line holds four bytes of each column.
template <class L>
struct Lines {
  static constexpr int64_t kLine = 4 * kPanel;
  static constexpr bool kEscapes = false;
  const std::byte* first;

  ATB_INLINE Lines(const Panel& panel, int64_t column) : first(panel.data + 4 * column) {}
  ATB_INLINE L::Words line(int i) const { return L::load(first + i * kLine); }
  // For a line that is read twice, once for each half.
  ATB_INLINE L::Words line_again(int i) const { return L::kRegisters > 16 ? line(i) : L::reload(first + i * kLine); }
};

template <class L>
ATB_INLINE L::Floats half_of(typename L::Words pairs, int k) {
  return k % 2 ? L::high_bf16(pairs) : L::low_bf16(pairs);
}

template <class L>
struct Step<Format::FLOAT32, L> : Lines<L> {
  using Lines<L>::Lines;
  ATB_INLINE L::Floats floats(int) const { return typename L::Floats(this->line(0)); }
};

template <class L>
struct Step<Format::FLOAT16, L> : Lines<L> {
  ATB_INLINE Step(const Panel& panel, int64_t column) : Lines<L>(panel, column / 2) {}
  ATB_INLINE L::Floats floats(int) const { return L::load_f16(this->first); }
};

template <class L>
struct Step<Format::BFLOAT16_ROWS, L> : Lines<L> {
  ATB_INLINE Step(const Panel& panel, int64_t column) : Lines<L>(panel, column / 2) {}
  ATB_INLINE L::Floats floats(int) const { return L::low_bf16(L::load_halves(this->first)); }
};

template <class L>
struct Step<Format::BFLOAT16, L> : Lines<L> {
  using Lines<L>::Lines;
  ATB_INLINE L::Words bf16_pairs(int) const { return this->line(0); }
  ATB_INLINE L::Floats floats(int k) const { return half_of<L>(this->line_again(0), k); }
};

template <class L>
struct Step<Format::BFLOAT12, L> : Lines<L> {
  using Bytes = L::Bytes;
  using Words = L::Words;
  static constexpr bool kEscapes = true;
  Bytes high[2];

  ATB_INLINE Step(const Panel& panel, int64_t column) : Lines<L>(panel, column) {
    constexpr uint32_t kLow = 0x0f0f0f0f;
    const Words codes = this->line(0), first = codes & kLow, second = codes >> 4 & kLow;
    if (__builtin_expect(panel.data == panel.next_escaped, false)) {
      const Words rest = L::load(panel.escape->nibbles + 4 * column);
      high[0] = Bytes(first | (rest & kLow) << 4), high[1] = Bytes(second | (rest & ~kLow));
    } else {
      const Bytes table = L::template load<Bytes>(kSignsAndExponents) + uint8_t(panel.exponent);
      high[0] = L::look_up(table, Bytes(first)), high[1] = L::look_up(table, Bytes(second));
    }
  }
  ATB_INLINE Words bf16_pairs(int k) const {
    const Bytes low = Bytes(this->line(1 + k / 4));
    return k % 4 < 2 ? L::template zip<0>(low, high[k / 4]) : L::template zip<1>(low, high[k / 4]);
  }
  ATB_INLINE L::Floats floats(int k) const { return half_of<L>(bf16_pairs(k), k); }

 private:
  static constexpr uint64_t kPositive = 0x0706050403020100, kNegative = kPositive | 0x8080808080808080;
  static constexpr uint64_t kSignsAndExponents[] = {kPositive, kNegative, kPositive, kNegative,
                                                    kPositive, kNegative, kPositive, kNegative};
};

template <class L>
struct Step<Format::INT16, L> : Lines<L> {
  using Lines<L>::Lines;
  ATB_INLINE L::Words int16_pairs(int k) const { return this->line(k / 2); }
};

template <class L>
struct Bytewise : Lines<L> {
  using Lines<L>::Lines;
  ATB_INLINE L::Words int8_quads(int k) const { return this->line(k / 4); }
  ATB_INLINE L::Words unsigned_quads(int k) const { return int8_quads(k) ^ 0x80808080; }
  // The even bytes of a quad, and then the odd ones. Activations are laid out to match.
  ATB_INLINE L::Words int16_pairs(int k) const {
    return k % 4 ? L::odd_bytes(this->line_again(k / 4)) : L::even_bytes(this->line(k / 4));
  }
};

template <class L>
struct Step<Format::INT8, L> : Bytewise<L> {
  using Bytewise<L>::Bytewise;
  // Every int8 is a bf16.
  ATB_INLINE L::Words bf16_pairs(int k) const {
    const typename L::Words quads = this->line(k / 4);
    return L::high_halves(L::byte_as_float(quads, k % 4), L::byte_as_float(quads, k % 4 + 1));
  }
};

// The bits of an integer weight, once it is unpacked.
constexpr int integer_bits(Format format) {
  return format == Format::TABLE4 ? 8 : format == Format::SMALL_TABLE4 ? 5 : kFormatBits[int64_t(format)];
}

// The codes of a quad, each in a byte, gathered from their planes.
template <int kBits, int kBelow = 0, class L>
ATB_INLINE L::Words gather_planes(const Lines<L>& lines, int quad) {
  constexpr int kWidth = std::bit_floor(unsigned(kBits - kBelow)), kQuads = 8 / kWidth;
  const int shift = quad % kQuads * kWidth - kBelow;
  const typename L::Words line = lines.line(kBelow + quad / kQuads);
  const typename L::Words plane =
      (shift < 0 ? line << -shift : line >> shift) & (((1u << kWidth) - 1) << kBelow) * 0x01010101;
  if constexpr (kBelow + kWidth < kBits) return plane | gather_planes<kBits, kBelow + kWidth>(lines, quad);
  return plane;
}

template <Format kFormat, class L>
  requires(span_of(kFormat) > 0)
struct Step<kFormat, L> : Lines<L> {
  using Words = L::Words;
  using Bytes = L::Bytes;
  using Floats = L::Floats;
  static constexpr int kBits = kFormatBits[int64_t(kFormat)];
  static constexpr bool kTable = integer_bits(kFormat) != kBits;
  static constexpr uint8_t kHalf = 1 << (integer_bits(kFormat) - 1);
  const float* scales;
  int64_t to_offsets;
  const void* table;

  ATB_INLINE Step(const Panel& panel, int64_t column)
      : Lines<L>(panel, column), scales(panel.scales + column), to_offsets(panel.to_offsets), table(panel.table) {}

  ATB_INLINE Words unsigned_quads(int k) const {
    const Words codes = gather_planes<kBits>(*this, k / 4);
    if constexpr (kTable) return Words(L::look_up(L::repeat_16_bytes(table) + kHalf, Bytes(codes)));
    return kBits == 8 ? codes ^ 0x80808080 : codes;
  }
  ATB_INLINE Words int8_quads(int k) const {
    if constexpr (kBits == 8) return this->line(k / 4);
    if constexpr (kTable)
      return Words(L::look_up(L::repeat_16_bytes(table), Bytes(gather_planes<kBits>(*this, k / 4))));
    return Words(Bytes(unsigned_quads(k)) - kHalf);
  }
  ATB_INLINE Floats floats(int k) const {
    const Words quads = int8_quads(k / 4 * 4);
    const float* const scale = scales + k / span_of(kFormat) * kPanel;
    const Floats scaled = L::byte_as_float(quads, k % 4) * L::template load<Floats>(scale);
    return to_offsets ? scaled - L::template load<Floats>(scale + to_offsets) : scaled;
  }
};

// An e4m3 that is moved into the bits of an fp16 has a 256th of its value. Two values of a quad are moved at once.
template <class L>
struct Step<Format::FLOAT8, L> : Lines<L> {
  using Halves = Packed<uint16_t, L::kBytes>;
  const float* scales;

  ATB_INLINE Step(const Panel& panel, int64_t column) : Lines<L>(panel, column / 2), scales(panel.scales + column) {}

  ATB_INLINE L::Floats floats(int k) const {
    const std::byte* const even = this->first + k / 4 * this->kLine;
    const Halves pairs = Halves(L::join(even, even + this->kLine / 2));
    const Halves moved = Halves(typename L::Shorts(k % 4 < 2 ? pairs << 8 : pairs & 0xff00) >> 1);
    // The sign's copy gives way to the exponent's top bit, which only NaN has.
    const Halves halves = moved ^ ((moved + 0x80) & 0x4000);
    const typename L::Floats values = L::load_f16(reinterpret_cast<const uint16_t*>(&halves) + k % 2 * L::kLanes);
    return values * (L::template load<typename L::Floats>(scales) * 256.f);
  }
};

}  // namespace atb
