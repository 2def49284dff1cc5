#include "matmul/matmul.h"

namespace atb {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;
// Streams run fastest with this lead.
constexpr int64_t kStreamLead = 1024;
// One core reads several streams faster than one: on Zen 3, two cores get 37 GB/s with three each, 28 with one.
constexpr int kStreams = 3 * kPanelVectors + 4 <= kRegisters ? 3 : 1;

// Few rows need more columns at once to keep the multipliers busy. Many leave no registers for them.
constexpr int tile_vectors(int64_t rows) { return std::min(kPanelVectors, rows <= 2 || kRegisters > 16 ? 4 : 2); }

// A register tile's share of a product.
struct Tile {
  const std::byte* a;
  int64_t a_row_bytes;
  const std::byte* panel;
  int64_t step_bytes, steps, column;
  Sums sums;
  const std::byte* ahead;
  int64_t ahead_bytes;                  // to prefetch for each step
  int64_t panel_gap = 0, sums_gap = 0;  // between the panels of a tile that spans several
};

// kRows rows, by the columns of part of a panel or else of kPanels whole ones.
template <int kRows_, int kPanels, int kColumnBytes>
struct Shape {
  static constexpr int kRows = kRows_, kWithin = kPanels > 1 ? kPanelVectors : tile_vectors(kRows);
  static constexpr int kVectors = kPanels * kWithin, kVectorBytes = kLanes * kColumnBytes;

  static ATB_INLINE const std::byte* weights(const Tile& tile, const std::byte* step, int v) {
    return step + v / kWithin * tile.panel_gap + v % kWithin * kVectorBytes;
  }

  static ATB_INLINE float* sums(const Tile& tile, int r, int v) {
    return tile.sums.data + r * tile.sums.stride + tile.column + v / kWithin * tile.sums_gap + v % kWithin * kLanes;
  }

  template <int kSteps>
  static ATB_INLINE void prefetch(const Tile& tile, const std::byte*& ahead) {
    // Many rows fetch a whole panel ahead, which would push their own out of L1.
    constexpr int kLocality = kRows > 2 ? 2 : 3;
    ATB_UNROLL for (int p = 0; p < kPanels; ++p) {
      ATB_UNROLL for (int line = 0; line < kSteps * kWithin * kVectorBytes; line += 64) {
        __builtin_prefetch(ahead + p * tile.panel_gap + line, 0, kLocality);
      }
    }
    ahead += kSteps * tile.ahead_bytes;
  }

  template <class Body>
  static ATB_INLINE void each(Body body) {
    ATB_UNROLL for (int r = 0; r < kRows; ++r) { ATB_UNROLL for (int v = 0; v < kVectors; ++v) body(r, v); }
  }
};

// Formats: how one step of a panel becomes vectors, for each of the values of k that it holds.
template <class T>
struct Plain {
  static constexpr int kDepth = 1, kColumnBytes = sizeof(T);
  static ATB_INLINE Vec widen(const std::byte* p, int) { return load(reinterpret_cast<const T*>(p)); }
};

struct PairedBf16 {
  static constexpr int kDepth = 2, kColumnBytes = 4;
  static ATB_INLINE Vec widen(const std::byte* p, int k) {
    return as_floats(k ? load_high_halves(p) : Bits::load_unaligned(reinterpret_cast<const uint32_t*>(p)) << 16);
  }
};

struct PairedInt8 {
  static constexpr int kColumnBytes = 2;
};

template <int kRows, class Format, int kPanels = 1>
  requires(!std::is_same_v<Format, PairedInt8>)
void multiply_tile(const Tile tile) {
  using S = Shape<kRows, kPanels, Format::kColumnBytes>;
  Vec sums[kRows][S::kVectors];
  S::each([&](int r, int v) ATB_FORMULA { sums[r][v] = tile.sums.resume ? load(S::sums(tile, r, v)) : Vec(0.f); });

  const std::byte *a = tile.a, *step = tile.panel + tile.column * Format::kColumnBytes, *ahead = tile.ahead;
#pragma GCC unroll 2
  for (int64_t left = tile.steps; left > 0; --left, a += 4 * Format::kDepth, step += tile.step_bytes) {
    S::template prefetch<1>(tile, ahead);
    ATB_UNROLL for (int k = 0; k < Format::kDepth; ++k) {
      Vec weights[S::kVectors];
      S::each([&](int r, int v) ATB_FORMULA {
        if (r == 0) weights[v] = Format::widen(S::weights(tile, step, v), k);
        add_product(sums[r][v], Vec(reinterpret_cast<const float*>(a + r * tile.a_row_bytes)[k]), weights[v]);
      });
    }
  }
  S::each([&](int r, int v) ATB_FORMULA { store(S::sums(tile, r, v), sums[r][v]); });
}

// Integer sums are exact within a group of the activations, and join the fp32 sums under its scale.
template <int kRows, std::same_as<PairedInt8> Format, int kPanels = 1>
void multiply_tile(const Tile tile) {
  using S = Shape<kRows, kPanels, Format::kColumnBytes>;
  if (!tile.sums.resume) S::each([&](int r, int v) ATB_FORMULA { store(S::sums(tile, r, v), 0.f); });

  const std::byte *a = tile.a, *step = tile.panel + tile.column * Format::kColumnBytes, *ahead = tile.ahead;
  const auto group = [&](int r) { return reinterpret_cast<const QuantizedGroup*>(a + r * tile.a_row_bytes); };
  for (int64_t left = tile.steps; left > 0; left -= kQ16Group / 2, a += kQ16GroupBytes) {
    Ints dots[kRows][S::kVectors];
    S::each([&](int r, int v) ATB_FORMULA { dots[r][v] = 0; });
    ATB_UNROLL for (int k = 0; k < kQ16Group; k += 2, step += 2 * kPanel) {
      if (k % 4 == 0) S::template prefetch<2>(tile, ahead);
      Ints weights[S::kVectors];
      S::each([&](int r, int v) ATB_FORMULA {
        if (r == 0) weights[v] = load_byte_pairs(S::weights(tile, step, v));
        add_product(dots[r][v], Ints(*reinterpret_cast<const int32_t*>(group(r)->values + k)), weights[v]);
      });
    }
    S::each([&](int r, int v) ATB_FORMULA {
      float* const sum = S::sums(tile, r, v);
      store(sum, fma(to_float(dots[r][v]), Vec(group(r)->scale), load(sum)));
    });
  }
}

template <class Body>
ATB_INLINE void visit_format(const Panel& panel, Body body) {
  switch (panel.dtype) {
    case DType::BFLOAT16:
      return panel.paired ? body(PairedBf16{}) : body(Plain<bf16>{});
    case DType::FLOAT16:
      return body(Plain<f16>{});
    case DType::INT8:
      return body(PairedInt8{});
    default:
      return body(Plain<float>{});
  }
}

Tile first_tile(const Operand& a, const Panel& panel, const Sums& sums) {
  const auto* const rows = static_cast<const std::byte*>(a.data);
  return {rows, a.row_bytes, panel.data, panel.step_bytes, panel.steps(a.depth), 0, sums, panel.data, 0};
}

template <class Format>
void multiply_as(const Operand& a, const Panel& panel, const Sums& sums, const std::byte* upcoming) {
  static constexpr void (*kByRows[kTileRows])(Tile) = {multiply_tile<1, Format>, multiply_tile<2, Format>,
                                                       multiply_tile<3, Format>, multiply_tile<4, Format>,
                                                       multiply_tile<5, Format>, multiply_tile<6, Format>};
  const int64_t tiles = ceil_div(a.rows, kTileRows);
  const int64_t passes = tiles * kPanelVectors / tile_vectors(a.rows);
  Tile tile = first_tile(a, panel, sums);
  if (upcoming) {
    // Several passes share the fetching of the next panel, so that memory is busy throughout.
    tile.ahead = passes == 1 ? panel.data + kStreamLead : upcoming;
    tile.ahead_bytes = ceil_div(panel.step_bytes, passes);
  }
  for (int64_t left = a.rows, tiles_left = tiles; left > 0; --tiles_left) {
    const int64_t rows = left >= tiles_left * kTileRows ? kTileRows : ceil_div(left, tiles_left);
    for (tile.column = 0; tile.column < kPanel; tile.column += tile_vectors(rows) * kLanes) {
      kByRows[rows - 1](tile);
      tile.ahead += tile.steps * tile.ahead_bytes;
    }
    left -= rows, tile.a += rows * a.row_bytes, tile.sums.data += rows * sums.stride;
  }
}

// Transposes squares of 32-bit lanes. read(row, at) gives a vector of a row's lanes.
template <class Read>
ATB_INLINE void transpose_lanes(const std::byte* const* rows, int64_t lanes, float* out, Read read) {
  for (int64_t column = 0; column < kPanel; column += kLanes) {
    for_lanes(lanes, [=](auto at) ATB_FORMULA {
      Vec square[kLanes];
      ATB_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = rows[column + i] ? read(rows[column + i], at) : Vec(0.f);
      }
      xsimd::transpose(square, square + kLanes);
      ATB_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (std::is_same_v<decltype(at), Whole> || at.index + i < lanes) {
          store(out + (at.index + i) * kPanel + column, square[i]);
        }
      }
    });
  }
}

}  // namespace

void multiply(const Operand& a, const Panel& panel, const Sums& sums, const std::byte* upcoming) {
  visit_format(panel, [&]<class Format>(Format) { multiply_as<Format>(a, panel, sums, upcoming); });
}

void multiply_row(const Operand& a, Panel panel, int64_t panel_bytes, int64_t count, float* sums) {
  const int64_t each = kStreams > 1 ? count / kStreams : 0;
  for (int64_t p = 0; p < each; ++p) {
    Tile tile = first_tile(a, panel, {sums + p * kPanel, 0, false});
    tile.panel += p * panel_bytes;
    tile.ahead = tile.panel + kStreamLead, tile.ahead_bytes = panel.step_bytes;
    tile.panel_gap = each * panel_bytes, tile.sums_gap = each * kPanel;
    visit_format(panel, [&]<class Format>(Format) { multiply_tile<1, Format, kStreams>(tile); });
  }
  panel.data += each * kStreams * panel_bytes;
  for (int64_t p = each * kStreams; p < count; ++p, panel.data += panel_bytes) {
    multiply(a, panel, {sums + p * kPanel, 0, false}, panel.data + panel_bytes);
  }
}

Panel transpose_into_panel(const std::byte* const* rows, DType dtype, int64_t depth, float* buffer) {
  // Pairs of bf16 move as they are, in half of the shuffles.
  const bool paired = dtype == DType::BFLOAT16 && depth % 2 == 0;
  visit(Row{nullptr, paired ? DType::FLOAT32 : dtype}, [&]<class T>(T*) {
    transpose_lanes(rows, paired ? depth / 2 : depth, buffer,
                    [](const std::byte* row, auto at) ATB_FORMULA { return at(reinterpret_cast<const T*>(row)); });
  });
  return Panel::packed({as_row(buffer).data, paired ? DType::BFLOAT16 : DType::FLOAT32});
}

}  // namespace atb
