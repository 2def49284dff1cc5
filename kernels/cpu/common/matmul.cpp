#include "common/matmul.h"

namespace atb {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;
// A stream runs at the speed of a plain read with this lead.
constexpr int64_t kStreamLead = 2048;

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
  int64_t ahead_bytes;  // to prefetch for each step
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

template <int kBytes>
ATB_INLINE void prefetch_step(const std::byte*& ahead, int64_t advance) {
  ATB_UNROLL for (int line = 0; line < kBytes; line += 64) __builtin_prefetch(ahead + line);
  ahead += advance;
}

template <int kRows, int kVectors, class Body>
ATB_INLINE void for_tile(Body body) {
  ATB_UNROLL for (int r = 0; r < kRows; ++r) { ATB_UNROLL for (int v = 0; v < kVectors; ++v) body(r, v); }
}

template <int kRows, class Format>
  requires(!std::is_same_v<Format, PairedInt8>)
void multiply_tile(const Tile tile) {
  constexpr int kVectors = tile_vectors(kRows), kVectorBytes = kLanes * Format::kColumnBytes;
  const auto place = [&](int r, int v) { return tile.sums.data + r * tile.sums.stride + tile.column + v * kLanes; };
  Vec sums[kRows][kVectors];
  for_tile<kRows, kVectors>([&](int r, int v)
                                ATB_FORMULA { sums[r][v] = tile.sums.resume ? load(place(r, v)) : Vec(0.f); });

  const std::byte *a = tile.a, *step = tile.panel + tile.column * Format::kColumnBytes, *ahead = tile.ahead;
#pragma GCC unroll 2
  for (int64_t left = tile.steps; left > 0; --left, a += 4 * Format::kDepth, step += tile.step_bytes) {
    prefetch_step<kVectors * kVectorBytes>(ahead, tile.ahead_bytes);
    ATB_UNROLL for (int k = 0; k < Format::kDepth; ++k) {
      Vec weights[kVectors];
      ATB_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = Format::widen(step + v * kVectorBytes, k);
      for_tile<kRows, kVectors>([&](int r, int v) ATB_FORMULA {
        const float value = reinterpret_cast<const float*>(a + r * tile.a_row_bytes)[k];
        add_product(sums[r][v], Vec(value), weights[v]);
      });
    }
  }
  for_tile<kRows, kVectors>([&](int r, int v) ATB_FORMULA { store(place(r, v), sums[r][v]); });
}

// Integer sums are exact within a group of the activations, and join the fp32 sums under its scale.
template <int kRows, std::same_as<PairedInt8> Format>
void multiply_tile(const Tile tile) {
  constexpr int kVectors = tile_vectors(kRows), kVectorBytes = kLanes * Format::kColumnBytes;
  const auto place = [&](int r, int v) { return tile.sums.data + r * tile.sums.stride + tile.column + v * kLanes; };
  if (!tile.sums.resume) for_tile<kRows, kVectors>([&](int r, int v) ATB_FORMULA { store(place(r, v), 0.f); });

  const std::byte *a = tile.a, *step = tile.panel + tile.column * Format::kColumnBytes, *ahead = tile.ahead;
  const auto group = [&](int r) { return reinterpret_cast<const QuantizedGroup*>(a + r * tile.a_row_bytes); };
  for (int64_t left = tile.steps; left > 0; left -= kQ16Group / 2, a += kQ16GroupBytes) {
    Ints dots[kRows][kVectors];
    for_tile<kRows, kVectors>([&](int r, int v) ATB_FORMULA { dots[r][v] = 0; });
    ATB_UNROLL for (int k = 0; k < kQ16Group; k += 2, step += 2 * kPanel) {
      if (k % 4 == 0) prefetch_step<2 * kVectors * kVectorBytes>(ahead, 2 * tile.ahead_bytes);
      Ints weights[kVectors];
      ATB_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = load_byte_pairs(step + v * kVectorBytes);
      for_tile<kRows, kVectors>([&](int r, int v) ATB_FORMULA {
        add_product(dots[r][v], Ints(*reinterpret_cast<const int32_t*>(group(r)->values + k)), weights[v]);
      });
    }
    for_tile<kRows, kVectors>([&](int r, int v) ATB_FORMULA {
      store(place(r, v), fma(to_float(dots[r][v]), Vec(group(r)->scale), load(place(r, v))));
    });
  }
}

template <class Format>
void multiply_as(const Operand& a, const Panel& panel, const Sums& sums, const std::byte* upcoming) {
  static constexpr void (*kByRows[kTileRows])(Tile) = {multiply_tile<1, Format>, multiply_tile<2, Format>,
                                                       multiply_tile<3, Format>, multiply_tile<4, Format>,
                                                       multiply_tile<5, Format>, multiply_tile<6, Format>};
  const int64_t tiles = ceil_div(a.rows, kTileRows);
  const int64_t passes = tiles * kPanelVectors / tile_vectors(a.rows);
  Tile tile{static_cast<const std::byte*>(a.data),
            a.row_bytes,
            panel.data,
            panel.step_bytes,
            panel.steps(a.depth),
            0,
            sums,
            panel.data,
            0};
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
  switch (panel.dtype) {
    case DType::BFLOAT16:
      return (panel.paired ? multiply_as<PairedBf16> : multiply_as<Plain<bf16>>)(a, panel, sums, upcoming);
    case DType::FLOAT16:
      return multiply_as<Plain<f16>>(a, panel, sums, upcoming);
    case DType::INT8:
      return multiply_as<PairedInt8>(a, panel, sums, upcoming);
    default:
      return multiply_as<Plain<float>>(a, panel, sums, upcoming);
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
