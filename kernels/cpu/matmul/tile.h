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
  if constexpr (span_of(kFormat) > 0) panel.scales += kGroup / span_of(kFormat) * kPanel;
}

template <class L>
ATB_INLINE void add_floats_at(typename L::Floats& sum, const float& x, typename L::Floats w) {
  if constexpr (requires { L::add_floats_at; }) return L::add_floats_at(sum, &x, w);
  L::add_floats(sum, typename L::Floats(L::broadcast(&x)), w);
}

// The scales and offsets of a vector's columns, for one span of codes.
template <class L, bool kOffsets>
struct Scaling {
  using Floats = L::Floats;
  Floats scales, offsets;

  ATB_INLINE Scaling(const float* line, int64_t to_offsets)
      : scales(L::template load<Floats>(line)),
        offsets(kOffsets ? L::template load<Floats>(line + to_offsets) : Floats{}) {}

  // total += x's scale * (scale * dots - offset * the sum of x)
  ATB_INLINE void add(Floats& total, L::Words dots, const Group<int8_t>& x, int64_t part) const {
    Floats scaled = __builtin_convertvector(typename L::Ints(dots), Floats) * scales;
    if (kOffsets) add_floats_at<L>(scaled, x.float_deficits[part], offsets);
    add_floats_at<L>(total, x.scale, scaled);
  }
};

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
  using D = DotProduct<kDot, L, integer_bits(kFormat)>;
  using S = Step<kFormat, L>;
  using Sum = D::Sum;
  using Floats = L::Floats;
  using Value = D::Value;
  static constexpr int kStep = step_of(kFormat), kVectors = kStreams * kWithin;
  static constexpr bool kCoded = span_of(kFormat) > 0;
  static constexpr int kSpan = kCoded ? span_of(kFormat) : kStep;
  static constexpr int kBands = (kRows + D::kRows - 1) / D::kRows;
  // A wide tile unpacks two vectors at a time, as it has no registers for the parts of more. Codes have no parts.
  static constexpr int kTogether = kRows == 1 && kCoded ? std::min(kWithin, 4) : kRows <= 2 ? 2 : kVectors;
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
    if (!tile_.sums.resume) each([&](int r, int v) ATB_FORMULA { L::store(place(r, v), Floats{}); });
    for (int64_t left = tile_.steps; left > 0; --left) {
      if (!kFetchesAsItGoes) fetch_ahead<1>(0, 0, 1);
      ATB_UNROLL for (int s = 0; s < kStreams; ++s) {
        if constexpr (kCoded && kStreams > 1) fetch_factors(s);
        multiply_span<0>(s);
        if constexpr (kSpan < kStep) multiply_span<1>(s);
      }
      ahead_ += tile_.ahead_bytes;
      advance_panels();
      advance_rows(sizeof(Group<Value>));
    }
  }

  // The sums start anew with each span, so streams take turns in the same registers.
  template <int kPart>
  ATB_INLINE void multiply_span(int stream) {
    // A large tile loops where its lines are all alike, so as to stay in the cache of decoded code.
    constexpr int kPiece = kRows <= 2 || kFormatBits[int64_t(kFormat)] < 8 ? kSpan : 8, kFirst = kPart * kSpan;
    const int first = stream * kWithin;
    ATB_UNROLL for (int r = 0; r < kRows; ++r) {
      ATB_UNROLL for (int v = first; v < first + kWithin; ++v) sums_[r / D::kRows][v] = D::start(deficit(r, kPart));
    }
    _Pragma("GCC unroll 1") for (int k = 0; k < kSpan; k += kPiece) {
      add_products<kPiece, kFirst>(offsetof(Group<Value>, values), k, first, first + kWithin);
      advance_rows(kPiece * sizeof(Value));
    }
    advance_rows(-int64_t(kSpan * sizeof(Value)));
    const bool other = kCoded ? panels_[0].to_offsets : tile_.sums.integers;
    other ? settle<true>(stream, kPart) : settle<false>(stream, kPart);
  }

  // The exact sums of a span join those in memory. kOther is for codes with offsets, and else for integer sums.
  template <bool kOther>
  ATB_INLINE void settle(int stream, int part) {
    const int64_t stride = tile_.sums.stride;
    float* sums = tile_.sums.data + tile_.column + stream * stride;
    ATB_UNROLL for (int r = 0; r < kRows; ++r, sums += stride) {
      asm volatile("" : "+r"(sums));
      Floats totals[kWithin];  // stored together, or what a row's vectors share would be read again for each
      ATB_UNROLL for (int i = 0, v = stream * kWithin; i < kWithin; ++i, ++v) {
        const typename L::Words dots = D::of_row(sums_[r / D::kRows][v], r % D::kRows, deficit(r, part));
        Floats& total = totals[i] = L::template load<Floats>(sums + i * L::kLanes);
        if constexpr (kCoded) {
          const Scaling<L, kOther> scaling(step(v).scales + part * kPanel, panels_[0].to_offsets);
          scaling.add(total, dots, group(r), part_of<kSpan>(part));
        } else if constexpr (kOther) {
          total = Floats(typename L::Words(total) + dots);
        } else {
          L::add_floats(total, __builtin_convertvector(typename L::Ints(dots), Floats),
                        Floats(L::broadcast(&group(r).scale)));
        }
      }
      ATB_UNROLL for (int i = 0; i < kWithin; ++i) L::store(sums + i * L::kLanes, totals[i]);
    }
  }

  ATB_INLINE const int32_t& deficit(int r, int part) {
    static constexpr int32_t kNone = 0;
    if constexpr (std::is_same_v<Value, int8_t>) return group(r).deficits[part_of<kSpan>(part)];
    return kNone;
  }

  // kCount values of the step from kFirst + first_k on, by those that lie `offset` bytes further along each row.
  template <int kCount, int kFirst = 0>
  ATB_INLINE void add_products(int64_t offset, int first_k, int begin = 0, int end = kVectors) {
    ATB_UNROLL for (int first = begin; first < end; first += kTogether) {
      if (L::kRegisters <= 16 && first) advance_rows(0);  // so that x is read again, and not kept on the stack
      [&]<int... v>(std::integer_sequence<int, v...>) ATB_FORMULA {
        const S steps[] = {step(first + v, first_k)...};
        _Pragma("GCC unroll 32") for (int k = kFirst; k < kFirst + kCount; k += D::kDepth) {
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
            if constexpr (requires { D::kRoom; }) {
              if ((k + D::kDepth) % std::min(D::kRoom, kCount) == 0) (D::carry(sums_[r][first + v]), ...);
            }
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

  // A step's factors seldom fill two cache lines.
  ATB_INLINE void fetch_factors(int stream) {
    ATB_UNROLL for (int i = 0; i < 2; ++i) __builtin_prefetch(ahead_ + stream * tile_.ahead_gap + 64 * i, 0, 2);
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

// Writes a panel's steps as the vectors that a dot product takes, which is again a panel. Its bytes are signed.
template <class L, Format kFormat, Dot kDot>
ATB_INLINE void unpack_steps(Panel& panel, int64_t steps, std::byte* out) {
  using D = DotProduct<kDot, L>;
  constexpr bool kBytes = std::is_same_v<typename D::Value, int8_t>;
  constexpr int kLine = 4 * kPanel, kDepth = 4 / sizeof(typename D::Value), kLines = step_of(kFormat) / kDepth;
  // The floats of a quad of codes share much of their unpacking, which a store between them would have done again.
  constexpr int kTogether = span_of(kFormat) && !kBytes ? 4 : 1;
  for (; steps > 0; --steps, out += kLines * kLine) {
    _Pragma("GCC unroll 2") for (int column = 0; column < kPanel; column += L::kLanes) {
      const Step<kFormat, L> step(panel, column);
      _Pragma("GCC unroll 32") for (int first = 0; first < kLines; first += kTogether) {
        typename L::Words lines[kTogether];
        ATB_UNROLL for (int i = 0; i < kTogether; ++i) {
          if constexpr (kBytes) {
            lines[i] = step.int8_quads((first + i) * kDepth);
          } else {
            lines[i] = typename L::Words(D::right(step, (first + i) * kDepth));
          }
        }
        ATB_UNROLL for (int i = 0; i < kTogether; ++i) L::store(out + (first + i) * kLine + 4 * column, lines[i]);
      }
    }
    advance<kFormat, L>(panel);
  }
}

template <class L, Format kFormat, Dot kDot>
void unpack(Panel panel, int64_t steps, std::byte* out) {
  unpack_steps<L, kFormat, kDot>(panel, steps, out);
}

}  // namespace atb
