// The product of int8 groups and scaled int8 codes on a matrix unit. The unit gives each group's exact sums, and the
// vectors scale them as a register tile does. So the bits are the same, and a few rows can stay with that tile.
#pragma once

#include "common/lanes.h"
#include "matmul/matrices.h"
#include "matmul/tile.h"

namespace atb {

// Bands of kHeight rows, whose totals stay in registers.
template <class M, class L, Format kFormat, bool kOffsets, int kHeight>
class CodedBands {
 public:
  // The last band ends with the last row. What it repeats is not stored.
  static void run(const Operand& a, const Panel& panel, const Sums& sums, Fetch next) {
    alignas(64) Dots ring[kRing];
    CodedBands bands(a, panel, next, ring);
    for (int64_t row = 0; row < a.rows; row += kHeight) {
      const int64_t first = std::min(row, a.rows - kHeight);
      bands.multiply_band(first, row - first, sums);
    }
  }

 private:
  using Floats = L::Floats;
  static constexpr int kSpan = span_of(kFormat), kParts = kGroup / kSpan, kVectors = 2;
  static constexpr int kLag = 3, kRing = 4;  // the vectors cannot read a store that is still on its way
  using Dots = int32_t[kHeight][kPanel];

  ATB_INLINE CodedBands(const Operand& a, const Panel& panel, Fetch next, Dots* ring)
      : unit_(kHeight, kSpan),
        x_(static_cast<const std::byte*>(a.data)),
        row_bytes_(a.row_bytes),
        spans_(steps_in(kFormat, a.depth) * kParts),
        panel_(panel),
        ring_(ring),
        ahead_(next.start),
        ahead_lines_(small_ceil_div(next.bytes, 64 * std::max<int64_t>(spans_, 1) * ceil_div(a.rows, kHeight))) {}

  // The unit runs ahead of the vectors, with two sets of registers in turn.
  ATB_INLINE void multiply_band(int64_t row, int64_t repeated, const Sums& sums) {
    const auto place = [&](int r, int v) { return sums.data + (row + r) * sums.stride + v * L::kLanes; };
    each([&](int r, int v)
             ATB_FORMULA { totals_[r][v] = sums.resume ? L::template load<Floats>(place(r, v)) : Floats{}; });
    const auto advance = [&]<int kSet>(int64_t i) ATB_FORMULA {
      if (i < spans_) multiply<kSet>(row, i);
      if (i >= 1 && i <= spans_) store<1 - kSet>(i - 1);
      if (i >= kLag && i < spans_ + kLag) settle(row, i - kLag);
    };
    for (int64_t i = 0; i < spans_ + kLag; i += 2)
      advance.template operator()<0>(i), advance.template operator()<1>(i + 1);
    each([&](int r, int v) ATB_FORMULA {
      if (r >= repeated) L::store(place(r, v), totals_[r][v]);
    });
  }

  template <int kSet>
  ATB_INLINE void multiply(int64_t row, uint64_t i) {
    const std::byte* const w = panel_.data + i * kSpan * kPanel;
    unit_.template clear<2 * kSet>(), unit_.template clear<2 * kSet + 1>();
    unit_.template load<4 + kSet>(group(row, i).values + i % kParts * kSpan, row_bytes_);
    unit_.template load<6>(w, 4 * kPanel);
    unit_.template add_quads<2 * kSet, 4 + kSet, 6>();
    unit_.template load<7>(w + kMatrixRowBytes, 4 * kPanel);
    unit_.template add_quads<2 * kSet + 1, 4 + kSet, 7>();
    for (int64_t line = 0; line < ahead_lines_; ++line, ahead_ += 64) __builtin_prefetch(ahead_, 0, 2);
  }

  template <int kSet>
  ATB_INLINE void store(uint64_t i) {
    unit_.template store<2 * kSet>(ring_[i % kRing][0], 4 * kPanel);
    unit_.template store<2 * kSet + 1>(ring_[i % kRing][0] + L::kLanes, 4 * kPanel);
  }

  ATB_INLINE void settle(int64_t row, uint64_t i) {
    const float* const line = panel_.scales + i * kPanel;
    const Scaling<L, kOffsets> scalings[] = {{line, panel_.to_offsets}, {line + L::kLanes, panel_.to_offsets}};
    const std::byte* x = reinterpret_cast<const std::byte*>(&group(row, i));
    ATB_UNROLL for (int r = 0; r < kHeight; ++r, x += row_bytes_) {
      asm volatile("" : "+r"(x));  // or GCC keeps an offset for each row, on the stack
      ATB_UNROLL for (int v = 0; v < kVectors; ++v) {
        const typename L::Words dots = L::load(ring_[i % kRing][r] + v * L::kLanes);
        scalings[v].add(totals_[r][v], dots, *reinterpret_cast<const Group<int8_t>*>(x), part_of<kSpan>(i % kParts));
      }
    }
  }

  ATB_INLINE const Group<int8_t>& group(int64_t row, uint64_t i) const {
    return reinterpret_cast<const Group<int8_t>*>(x_ + row * row_bytes_)[i / kParts];
  }

  template <class Body>
  static ATB_INLINE void each(Body body) {
    ATB_UNROLL for (int r = 0; r < kHeight; ++r) { ATB_UNROLL for (int v = 0; v < kVectors; ++v) body(r, v); }
  }

  M unit_;
  const std::byte* const x_;
  const int64_t row_bytes_, spans_;
  const Panel panel_;
  Dots* const ring_;
  const std::byte* ahead_;
  const int64_t ahead_lines_;  // for each span of each band
  Floats totals_[kHeight][kVectors];
};

// Tall bands take a tenth less for each row, and may repeat more rows.
template <class M, class L, Format kFormat>
void multiply_coded_bands(const Operand& a, const Panel& panel, const Sums& sums, Fetch next) {
  constexpr int kTall = 12;
  static constexpr decltype(Microkernel::many_rows) kShapes[2][2] = {
      {CodedBands<M, L, kFormat, false, kManyRows>::run, CodedBands<M, L, kFormat, true, kManyRows>::run},
      {CodedBands<M, L, kFormat, false, kTall>::run, CodedBands<M, L, kFormat, true, kTall>::run}};
  const bool tall = a.rows >= kTall && 9 * round_up(a.rows, kTall) < 10 * round_up(a.rows, kManyRows);
  kShapes[tall][panel.to_offsets != 0](a, panel, sums, next);
}

}  // namespace atb
