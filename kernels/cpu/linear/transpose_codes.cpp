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
      for_lanes(width, [&](auto at) ATB_FORMULA {
        for (int64_t f = 0; f < fields.size(0); ++f) {
          for (int64_t word = first; word < end; word += kLanes) write_square(at, f, word);
        }
      });
    }
  }

  ATB_INLINE void write_square(auto at, int64_t f, int64_t first) const {
    Vec square[kLanes];
    for (int i = 0; i < kLanes; ++i) square[i] = gather_word(at, fields.row().as<int32_t>()[f], first + i);
    transpose(square);
    for (int64_t i = 0; i < std::min<int64_t>(kLanes, width - at.index); ++i) {
      float* const row = out.row((at.index + i) * fields.size(0) + f, first).template as<float>();
      length - first < kLanes ? store_few(row, length - first, square[i]) : store(row, square[i]);
    }
  }

  ATB_INLINE Vec gather_word(auto at, int32_t field, int64_t word) const {
    Bits codes(0);
    for (int64_t k = std::min((word + 1) * per_word, depth) - 1; k >= word * per_word; --k) {
      const Pick pick = picks.row().as<Pick>()[k];
      const float* const row = source + pick.row * width;
      at.fetch(row + 2 * stretch);  // there are too many rows for the core to follow
      codes = codes << int32_t(bits) | (as_bits(at(row)) >> (pick.shift + field) & ((1u << bits) - 1));
    }
    return as_floats(codes);
  }
};

Registered<TransposeCodes> registered;

}  // namespace
}  // namespace atb
