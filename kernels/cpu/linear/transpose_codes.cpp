// out[w * fields + f] = the codes that `picks` finds in field f of column w, for a vector of columns at once.
#include "tiling/transpose_codes.h"

#include "common/row.h"

namespace atb {
namespace {

struct Pick {
  int32_t row, shift;
};

struct TransposeCodes : TransposeCodesArguments {
  const int64_t depth = picks.size(0), width = words.size(1), length = out.size(1), per_word = 32 / bits;
  const float* const source = words.row().as<float>();

  void run(Block block) const {
    for (const int64_t item : block.items(tiling)) {
      const int64_t first = item * stretch, end = std::min(first + stretch, length);
      for_lanes(width,
                [&](auto at) ATB_FORMULA { read_stretch(at, first * per_word), write_stretch(at.index, first, end); });
    }
  }

  // Into one place, as rows that lie a power of two apart would push one another out of the cache.
  ATB_INLINE void read_stretch(auto at, int64_t first) const {
    const int64_t count = std::min(stretch * per_word, depth - first);
    for (int64_t k = 0; k < count; ++k) {
      const Pick pick = picks.row().as<Pick>()[first + k];
      const float* const row = source + pick.row * width;
      at.fetch(row + 2 * stretch);  // there are too many rows for the core to follow
      store(picked + k * kLanes, as_floats(as_bits(at(row)) >> pick.shift));
    }
    std::fill(picked + count * kLanes, picked + stretch * per_word * kLanes, 0.f);
  }

  void write_stretch(int64_t column, int64_t first, int64_t end) const {
    for (int64_t f = 0; f < fields.size(0); ++f) {
      const int32_t field = fields.row().as<int32_t>()[f];
      for (int64_t word = first; word < end; word += kLanes) {
        Vec square[kLanes];
        for (int i = 0; i < kLanes; ++i) {
          square[i] = bits == 4 ? join<4>(word - first + i, field) : join<8>(word - first + i, field);
        }
        transpose(square);
        for (int64_t i = 0; i < std::min<int64_t>(kLanes, width - column); ++i) {
          float* const row = out.row((column + i) * fields.size(0) + f, word).as<float>();
          end - word < kLanes ? store_few(row, end - word, square[i]) : store(row, square[i]);
        }
      }
    }
  }

  template <int kBits>
  ATB_INLINE Vec join(int64_t word, int32_t field) const {
    Bits codes(0);
    ATB_UNROLL for (int i = 0; i < 32 / kBits; ++i) {
      codes |= (as_bits(load(picked + (word * 32 / kBits + i) * kLanes)) >> field & ((1u << kBits) - 1)) << i * kBits;
    }
    return as_floats(codes);
  }
};

Registered<TransposeCodes> registered;

}  // namespace
}  // namespace atb
