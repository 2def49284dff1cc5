// The register tile, written once for every format, dot product and vector width.
#pragma once

#include <type_traits>

#include "matmul/dots.h"
#include "matmul/formats.h"
#include "matmul/microkernel.h"

namespace atb {

// Few rows need more columns at once to keep the multipliers busy. Many leave no registers for them.
template <class L>
constexpr int tile_vectors(int rows) {
  return std::min<int>(kPanel / L::kLanes, rows <= 2 || L::kRegisters > 16 ? 4 : 2);
}

template <Format kFormat, class L>
ATB_INLINE void advance(Panel& panel) {
  if (Step<kFormat, L>::kEscapes && __builtin_expect(panel.data == panel.next_escaped, false)) {
    panel.pass_escape();
    __builtin_prefetch(panel.escape + 1), __builtin_prefetch(panel.escape->nibbles + 64);
  }
  // Only a format of single values may lie in a caller's tensor, with a stride of its own.
  panel.data += step_of(kFormat) == 1 ? panel.step_bytes : step_bytes_of(kFormat);
}

// kRows rows, by the columns of part of a panel or else of kStreams whole ones.
template <class L, Format kFormat, Dot kDot, int kRows, int kStreams = 1>
class RegisterTile {
 public:
  static constexpr int kWithin = kStreams > 1 ? kPanel / L::kLanes : tile_vectors<L>(kRows);

  static void run(const Tile& tile) {
    RegisterTile registers(tile);
    if constexpr (std::is_same_v<Sum, Floats>) {
      registers.multiply_floats();
    } else {
      registers.multiply_integers();
    }
  }

 private:
  using D = DotProduct<kDot, L>;
  using S = Step<kFormat, L>;
  using Sum = D::Sum;
  using Floats = L::Floats;
  using Value = D::Value;
  static constexpr int kStep = step_of(kFormat), kVectors = kStreams * kWithin;
  static constexpr int kBands = (kRows + D::kRows - 1) / D::kRows;
  // A wide tile unpacks two vectors at a time, as it has no registers for the parts of more.
  static constexpr int kTogether = kRows <= 2 ? 2 : kVectors;
  // A step of integers is many cache lines. Asking for all at once would stall a tile that memory bounds.
  static constexpr bool kFetchesAsItGoes = kRows <= 2 && !std::is_same_v<Sum, Floats>;
  // x86 has too few registers for a pointer to each row, and reaches three rows from one.
  static constexpr int kPointers = (kRows + 2) / 3;

  ATB_INLINE explicit RegisterTile(const Tile& tile) : tile_(tile) {
    ATB_UNROLL for (int i = 0; i < kPointers; ++i) rows_[i] = tile.a + 3 * i * row_bytes_;
    ATB_UNROLL for (int s = 0; s < kStreams; ++s) panels_[s] = tile.panels[s];
  }

  ATB_INLINE void multiply_floats() {
    constexpr int kUnrolled = std::max(4 / kStep, 1);
    each([&](int r, int v)
             ATB_FORMULA { sums_[r][v] = tile_.sums.resume ? L::template load<Floats>(place(r, v)) : Floats{}; });
    int64_t left = tile_.steps;
    for (; left >= kUnrolled; left -= kUnrolled) float_steps<kUnrolled>();
    for (; kUnrolled > 1 && left; --left) float_steps<1>();
    each([&](int r, int v) ATB_FORMULA { L::store(place(r, v), sums_[r][v]); });
  }

  template <int kSteps>
  ATB_INLINE void float_steps() {
    ATB_UNROLL for (int s = 0; s < kStreams; ++s) fetch_ahead<kSteps>(s, 0, 1);
    ahead_ += kSteps * tile_.ahead_bytes;
    ATB_UNROLL for (int i = 0; i < kSteps; ++i) {
      add_products<kStep>(i * kStep * sizeof(Value), 0);
      advance_panels();
    }
    advance_rows(kSteps * kStep * sizeof(Value));
  }

  // A step is one group of the activations.
  ATB_INLINE void multiply_integers() {
    constexpr int kPiece = kRows <= 2 ? kStep : 8;  // so that a large tile's loop stays in the cache of decoded code
    if (!tile_.sums.resume) each([&](int r, int v) ATB_FORMULA { L::store(place(r, v), Floats{}); });
    for (int64_t left = tile_.steps; left > 0; --left) {
      if (!kFetchesAsItGoes) fetch_ahead<1>(0, 0, 1);
      each([&](int r, int v) ATB_FORMULA { sums_[r / D::kRows][v] = D::start(group(r)); });
      _Pragma("GCC unroll 1") for (int k = 0; k < kStep; k += kPiece) {
        add_products<kPiece>(offsetof(Group<Value>, values), k);
        advance_rows(kPiece * sizeof(Value));
      }
      advance_rows(-int64_t(kStep * sizeof(Value)));
      tile_.sums.integers ? settle<true>() : settle<false>();
      ahead_ += tile_.ahead_bytes;
      advance_panels();
      advance_rows(sizeof(Group<Value>));
    }
  }

  // The exact sums of a group join those in memory.
  template <bool kIntegers>
  ATB_INLINE void settle() {
    float* sums = tile_.sums.data + tile_.column;
    const int64_t stride = tile_.sums.stride;
    ATB_UNROLL for (int r = 0; r < kRows; ++r, sums += stride) {
      asm volatile("" : "+r"(sums));
      ATB_UNROLL for (int v = 0; v < kVectors; ++v) {
        float* const sum = sums + v / kWithin * stride + v % kWithin * L::kLanes;
        const typename L::Words dots = D::of_row(sums_[r / D::kRows][v], r % D::kRows);
        if constexpr (kIntegers) {
          L::store(sum, L::load(sum) + dots);
        } else {
          Floats scale = Floats(L::broadcast(&group(r).scale)), total = L::template load<Floats>(sum);
          if constexpr (S::kScaled) scale *= step(v).scales();
          L::add_floats(total, __builtin_convertvector(typename L::Ints(dots), Floats), scale);
          L::store(sum, total);
        }
      }
    }
  }

  // kCount values of the step from `first_k` on, by those that lie `offset` bytes further along each row.
  template <int kCount>
  ATB_INLINE void add_products(int64_t offset, int first_k) {
    ATB_UNROLL for (int first = 0; first < kVectors; first += kTogether) {
      if (L::kRegisters <= 16 && first) advance_rows(0);  // so that x is read again, and not kept on the stack
      [&]<int... v>(std::integer_sequence<int, v...>) ATB_FORMULA {
        const S steps[] = {step(first + v, first_k)...};
        ATB_UNROLL for (int k = 0; k < kCount; k += D::kDepth) {
          if constexpr (kFetchesAsItGoes) {
            const int part = (first % kWithin / kTogether * kStep + k) / D::kDepth;
            fetch_ahead<1>(first / kWithin, part, kWithin / kTogether * kStep / D::kDepth);
          }
          const decltype(D::right(steps[0], k)) weights[] = {D::right(steps[v], k)...};
          ATB_UNROLL for (int r = 0; r < kRows; r += D::kRows) {
            const std::byte* const place = row(r) + offset + k * sizeof(Value);
            // Where the address has no index, a broadcast within the product saves an instruction.
            if constexpr (kDot == Dot::FLOAT32 && requires { L::add_floats_at; }) {
              if (r % 3 == 0) {
                (L::add_floats_at(sums_[r][first + v], place, weights[v]), ...);
                continue;
              }
            }
            const auto x = D::left(place, r + 1 < kRows ? row_bytes_ : 0);
            (D::add(sums_[r / D::kRows][first + v], x, weights[v]), ...);
          }
        }
      }(std::make_integer_sequence<int, kTogether>());
    }
  }

  // One of `parts` shares of what so many steps of a stream will read.
  template <int kSteps>
  ATB_INLINE void fetch_ahead(int stream, int part, int parts) {
    constexpr int kRead = kSteps * step_bytes_of(kFormat) * kWithin * L::kLanes / kPanel;
    constexpr int kLines = (std::min(kRead, kRows > 6 ? 64 * kSteps * kStep : kRead) + 63) / 64;
    // Many rows fetch a whole panel ahead, which would push their own out of L1.
    constexpr int kLocality = kRows > 2 ? 2 : 3;
    const std::byte* const ahead = kStreams > 1 ? panels_[stream].data + kStreamLead : ahead_;
    _Pragma("GCC unroll 32") for (int i = kLines * part / parts; i < kLines * (part + 1) / parts; ++i) {
      __builtin_prefetch(ahead + 64 * i, 0, kLocality);
    }
  }

  ATB_INLINE void advance_panels() { ATB_UNROLL for (Panel& panel : panels_) advance<kFormat, L>(panel); }

  ATB_INLINE void advance_rows(int64_t bytes) {
    ATB_UNROLL for (int i = 0; i < kPointers; ++i) {
      const std::byte* next = rows_[i] + bytes;
      asm volatile("" : "+r"(next));  // or GCC makes a pointer for each row after all
      rows_[i] = next;
    }
  }

  ATB_INLINE int64_t column(int v) const { return tile_column_ + v % kWithin * L::kLanes; }
  ATB_INLINE S step(int v, int first_k = 0) const {
    S step(panels_[v / kWithin], column(v));
    step.first += first_k * (kPanel * kFormatBits[int64_t(kFormat)] / 8);
    return step;
  }
  ATB_INLINE const std::byte* row(int r) {
    if (r % 3) asm volatile("" : "+r"(row_bytes_));  // or GCC spends instructions on what an address does for free
    return rows_[r / 3] + r % 3 * row_bytes_;
  }
  ATB_INLINE const Group<Value>& group(int r) { return *reinterpret_cast<const Group<Value>*>(row(r)); }
  ATB_INLINE float* place(int r, int v) const {
    return tile_.sums.data + (r + v / kWithin) * tile_.sums.stride + column(v);
  }

  template <class Body>
  static ATB_INLINE void each(Body body) {
    ATB_UNROLL for (int r = 0; r < kRows; ++r) { ATB_UNROLL for (int v = 0; v < kVectors; ++v) body(r, v); }
  }

  const Tile tile_;
  const int64_t tile_column_ = kWithin * L::kLanes == kPanel ? 0 : tile_.column;
  int64_t row_bytes_ = tile_.a_row_bytes;
  const std::byte* ahead_ = tile_.ahead;
  const std::byte* rows_[kPointers];
  Panel panels_[kStreams] = {};
  Sum sums_[kBands][kVectors];
};

// Writes a panel's steps as the vectors that a dot product takes, which is again a panel.
template <class L, Format kFormat, Dot kDot>
ATB_INLINE void unpack_steps(Panel& panel, int64_t steps, std::byte* out) {
  using D = DotProduct<kDot, L>;
  constexpr int kLine = 4 * kPanel, kLines = step_of(kFormat) / D::kDepth;
  for (; steps > 0; --steps, out += kLines * kLine) {
    ATB_UNROLL for (int column = 0; column < kPanel; column += L::kLanes) {
      const Step<kFormat, L> step(panel, column);
      ATB_UNROLL for (int i = 0; i < kLines; ++i) L::store(out + i * kLine + 4 * column, D::right(step, i * D::kDepth));
    }
    advance<kFormat, L>(panel);
  }
}

template <class L, Format kFormat, Dot kDot>
void unpack(Panel panel, int64_t steps, std::byte* out) {
  unpack_steps<L, kFormat, kDot>(panel, steps, out);
}

}  // namespace atb
