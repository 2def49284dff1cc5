// The product of int8 groups and scaled int8 codes on a matrix unit. The unit gives each group's exact sums, and the
// vectors scale them as a register tile does. So the bits are the same, and a few rows can stay with that tile.
#pragma once

#include "common/lanes.h"
#include "matmul/matrices.h"
#include "matmul/tile.h"

namespace atb {

template <class M, class L, Format kFormat>
class CodedMatrixTile {
 public:
  static void run(const Operand& a, const Panel& panel, const Sums& sums, Fetch next) {
    alignas(64) Dots ring[kRing];
    CodedMatrixTile tile(a, panel, next, ring);
    for (int64_t row = 0; row < a.rows; row += kMatrixRows) {
      panel.to_offsets ? tile.template band<true>(row, sums) : tile.template band<false>(row, sums);
    }
  }

 private:
  static constexpr int kSpan = span_of(kFormat), kParts = kGroup / kSpan, kRing = 4;
  static constexpr int64_t kLine = 4 * kPanel;
  using Dots = int32_t[kMatrixRows][kPanel];

  ATB_INLINE CodedMatrixTile(const Operand& a, const Panel& panel, Fetch next, Dots* ring)
      : unit_(std::min(a.rows, kMatrixRows), kSpan),
        x_(static_cast<const std::byte*>(a.data)),
        row_bytes_(a.row_bytes),
        rows_(a.rows),
        spans_(steps_in(kFormat, a.depth) * kParts),
        panel_(panel),
        ring_(ring),
        ahead_(next.start),
        ahead_lines_(small_ceil_div(next.bytes, 64 * std::max<int64_t>(spans_, 1) * ceil_div(a.rows, kMatrixRows))) {}

  // The last band ends with the last row, so the unit may repeat rows that are then left out.
  // The unit runs ahead of the vectors, with two sets of registers in turn.
  template <bool kOffsets>
  ATB_INLINE void band(int64_t row, const Sums& sums) {
    const int64_t count = std::min(kMatrixRows, rows_ - row), repeated = row ? kMatrixRows - count : 0;
    float* const totals = sums.data + row * sums.stride;
    for (int64_t r = 0; r < count && !sums.resume; ++r) std::fill_n(totals + r * sums.stride, kPanel, 0.f);
    const auto advance = [&]<int kSet>(int64_t i) ATB_FORMULA {
      if (i < spans_) multiply<kSet>(row - repeated, i);
      if (i >= 1 && i <= spans_) store<1 - kSet>(i - 1);
      if (i >= 2 && i < spans_ + 2)
        settle<kOffsets>(row, count, i - 2, ring_[(i - 2) % kRing][repeated], totals, sums.stride);
    };
    for (int64_t i = 0; i < spans_ + 2; i += 2)
      advance.template operator()<0>(i), advance.template operator()<1>(i + 1);
  }

  template <int kSet>
  ATB_INLINE void multiply(int64_t row, int64_t i) {
    const std::byte* const w = panel_.data + i * kSpan * kPanel;
    unit_.template clear<2 * kSet>(), unit_.template clear<2 * kSet + 1>();
    unit_.template load<4 + kSet>(group(row, i).values + i % kParts * kSpan, row_bytes_);
    unit_.template load<6>(w, kLine);
    unit_.template add_quads<2 * kSet, 4 + kSet, 6>();
    unit_.template load<7>(w + kMatrixRowBytes, kLine);
    unit_.template add_quads<2 * kSet + 1, 4 + kSet, 7>();
    for (int64_t line = 0; line < ahead_lines_; ++line, ahead_ += 64) __builtin_prefetch(ahead_, 0, 2);
  }

  template <int kSet>
  ATB_INLINE void store(int64_t i) {
    unit_.template store<2 * kSet>(ring_[i % kRing][0], kLine);
    unit_.template store<2 * kSet + 1>(ring_[i % kRing][0] + kPanel / 2, kLine);
  }

  template <bool kOffsets>
  ATB_INLINE void settle(int64_t row, int64_t count, int64_t i, const int32_t* dots, float* totals, int64_t stride) {
    const float* const scales = panel_.scales + i * kPanel;
    const Scaling<L, kOffsets> left(scales, panel_.to_offsets), right(scales + L::kLanes, panel_.to_offsets);
    const std::byte* x = reinterpret_cast<const std::byte*>(&group(row, i));
    _Pragma("GCC unroll 4") for (; count > 0; --count, x += row_bytes_, dots += kPanel, totals += stride) {
      const auto& activations = *reinterpret_cast<const Group<int8_t>*>(x);
      const int32_t& deficit = activations.template deficit_of<kSpan>(i % kParts);
      left.add(totals, L::load(dots), activations.scale, deficit);
      right.add(totals + L::kLanes, L::load(dots + L::kLanes), activations.scale, deficit);
    }
  }

  ATB_INLINE const Group<int8_t>& group(int64_t row, int64_t i) const {
    return reinterpret_cast<const Group<int8_t>*>(x_ + row * row_bytes_)[uint64_t(i) / kParts];
  }

  M unit_;
  const std::byte* const x_;
  const int64_t row_bytes_, rows_, spans_;
  const Panel panel_;
  Dots* const ring_;
  const std::byte* ahead_;
  const int64_t ahead_lines_;  // for each span of each band
};

}  // namespace atb
