// The product on a matrix unit, written once for every format that can be read as bf16.
//
// The unit sums a block of kGroup values at once, and rounds otherwise than a chain of dot products does. So it
// serves a single row too, whose bits would else depend on its batch.
#pragma once

#include "common/lanes.h"
#include "matmul/matrices.h"
#include "matmul/tile.h"

namespace atb {

// A core guesses ahead within each page that it sees being read. So a run of memory is asked for in windows of
// several pages, a line of each in turn, which on Emerald Rapids brings a fifth more than asking in order.
inline constexpr int64_t kPage = 4096, kWindowPages = 4, kWindow = kWindowPages * kPage, kRound = 64 * kWindowPages;

// The round of its window that `place` counts up to.
ATB_INLINE void fetch_round(const std::byte* place) {
  const uintptr_t offset = uintptr_t(place) % kWindow;
  const std::byte* const first = place - offset + offset / kRound * 64;
  ATB_UNROLL for (int page = 0; page < kWindowPages; ++page) __builtin_prefetch(first + page * kPage, 0, 2);
}

template <class M, class L, Format kFormat>
class MatrixTile {
 public:
  static void run(const Operand& a, const Panel& panel, const Sums& sums, const std::byte* upcoming) {
    Room room;
    MatrixTile(a, panel, sums, upcoming, room).multiply(a.depth);
  }

 private:
  static constexpr int64_t kLine = 4 * kPanel, kBlockBytes = kMatrixRows * kLine;
  static constexpr int64_t kBlockSteps = kGroup / step_of(kFormat), kPackedBytes = kBlockSteps * step_bytes_of(kFormat);
  // So many blocks stay in L1, while the rows stream past them.
  static constexpr int64_t kPieceBlocks = 18;
  // The unit cannot read a store that is still on its way, so unpacking runs this many blocks ahead of it.
  static constexpr int64_t kLead = 3, kRing = 4;
  static constexpr bool kInPlace = kFormat == Format::BFLOAT16;

  // Apart from the other members, which can then live in registers.
  struct Room {
    const std::byte* blocks[kPieceBlocks];
    alignas(64) std::byte unpacked[kInPlace ? 1 : kPieceBlocks][kBlockBytes];
  };

  ATB_INLINE MatrixTile(const Operand& a, const Panel& panel, const Sums& sums, const std::byte* upcoming, Room& room)
      : unit_(std::min(a.rows, kMatrixRows), kMatrixRowBytes),
        room_(room),
        x_(static_cast<const std::byte*>(a.data)),
        row_bytes_(a.row_bytes),
        rows_(a.rows),
        sums_(sums),
        panel_(panel),
        steps_(steps_in(kFormat, a.depth)),
        ahead_(upcoming && passes() == 1 ? panel.data + kWindow + kPage : upcoming),
        ahead_lines_(upcoming && passes() > 1 ? small_ceil_div(kPackedBytes, 64 * passes()) : 0) {}

  ATB_INLINE int64_t passes() const { return ceil_div(rows_, 2 * kMatrixRows); }

  ATB_INLINE void multiply(int64_t depth) {
    int64_t left = ceil_div(depth, kGroup);
    for (int64_t pieces = passes() == 1 || left <= kPieceBlocks ? 1 : ceil_div(left, kPieceBlocks); pieces; --pieces) {
      const int64_t blocks = pieces == 1 ? left : small_ceil_div(left, pieces);
      multiply_piece(blocks);
      left -= blocks, x_ += blocks * kMatrixRowBytes, sums_.resume = true;
    }
  }

  // Two bands of rows go together, after one alone if their number is odd. The last band ends with the last row,
  // and may so repeat rows of its partner, to the same effect.
  ATB_INLINE void multiply_piece(int64_t blocks) {
    const auto partner = [&](int64_t row) { return std::min(row + kMatrixRows, rows_ - kMatrixRows); };
    const bool odd = ceil_div(rows_, kMatrixRows) % 2;
    odd ? pass<false, true>(blocks, 0, 0) : pass<true, true>(blocks, 0, partner(0));
    for (int64_t row = odd ? kMatrixRows : 2 * kMatrixRows; row < rows_; row += 2 * kMatrixRows) {
      pass<true, false>(blocks, row, partner(row));
    }
  }

  // Registers 0 to 3 hold the sums, 4 and 5 the rows of x, and 6 and 7 the two halves of the panel.
  template <bool kTwoBands, bool kFirst>
  ATB_INLINE void pass(int64_t blocks, int64_t upper, int64_t lower) {
    for (int64_t i = 0; kFirst && i < std::min(kLead, blocks); ++i) take_block(i);
    start<0>(upper);
    if (kTwoBands) start<2>(lower);
    for (int64_t i = 0; i < blocks; ++i) {
      const std::byte *const x = x_ + i * kMatrixRowBytes, *const w = room_.blocks[kFirst ? place(i) : i];
      unit_.template load<4, false>(x + upper * row_bytes_, row_bytes_);
      unit_.template load<6>(w, kLine);
      unit_.template add_bf16_pairs<0, 4, 6>();
      unit_.template load<7>(w + kMatrixRowBytes, kLine);
      unit_.template add_bf16_pairs<1, 4, 7>();
      if (kTwoBands) {
        unit_.template load<5, false>(x + lower * row_bytes_, row_bytes_);
        unit_.template add_bf16_pairs<2, 5, 6>();
        unit_.template add_bf16_pairs<3, 5, 7>();
      }
      fetch_ahead();
      if (kFirst && i + kLead < blocks) take_block(i + kLead);
    }
    finish<0>(upper);
    if (kTwoBands) finish<2>(lower);
  }

  // Memory bounds a single pass, which follows its own panel on: far ahead into L2, and a block ahead into L1.
  // Several passes share the fetching of the next panel.
  ATB_INLINE void fetch_ahead() {
    if (ahead_ && passes() == 1) {
      ATB_UNROLL for (int64_t i = 0; i < kPackedBytes; i += kRound, ahead_ += kRound) {
        fetch_round(ahead_);
        ATB_UNROLL for (int j = 0; j < kRound; j += 64) __builtin_prefetch(panel_.data + kPackedBytes + i + j);
      }
    }
    for (int64_t line = 0; line < ahead_lines_; ++line, ahead_ += 64) __builtin_prefetch(ahead_, 0, 2);
  }

  // A single pass reads each block once, and needs room for few.
  ATB_INLINE int64_t place(int64_t block) const { return passes() == 1 ? block % kRing : block; }

  // Finds the panel's next block, as bf16 and with zeros after its last step.
  ATB_INLINE void take_block(int64_t block) {
    std::byte* const room = room_.unpacked[kInPlace ? 0 : place(block)];
    const std::byte*& found = room_.blocks[place(block)] = room;
    if (steps_ < kBlockSteps) {
      std::memset(room, 0, kBlockBytes);
      unpack_steps<L, kFormat, Dot::BFLOAT16>(panel_, steps_, room);
    } else if (kInPlace) {
      found = std::exchange(panel_.data, panel_.data + kBlockBytes);
    } else {
      unpack_steps<L, kFormat, Dot::BFLOAT16>(panel_, kBlockSteps, room);
    }
    steps_ -= kBlockSteps;
  }

  template <int kSums>
  ATB_INLINE void start(int64_t row) {
    if (!sums_.resume) return unit_.template clear<kSums>(), unit_.template clear<kSums + 1>();
    unit_.template load<kSums, false>(sums_.data + row * sums_.stride, 4 * sums_.stride);
    unit_.template load<kSums + 1, false>(sums_.data + row * sums_.stride + kPanel / 2, 4 * sums_.stride);
  }

  template <int kSums>
  ATB_INLINE void finish(int64_t row) {
    unit_.template store<kSums>(sums_.data + row * sums_.stride, 4 * sums_.stride);
    unit_.template store<kSums + 1>(sums_.data + row * sums_.stride + kPanel / 2, 4 * sums_.stride);
  }

  M unit_;
  Room& room_;
  const std::byte* x_;
  const int64_t row_bytes_, rows_;
  Sums sums_;
  Panel panel_;
  int64_t steps_;  // that are left
  const std::byte* ahead_;
  const int64_t ahead_lines_;  // for each block of each pass
};

}  // namespace atb
