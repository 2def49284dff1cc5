// Turns a chunk's products into weights, exp(score - peak), in the form that the product with the values takes.
#pragma once

#include "attention/value_products.h"
#include "common/functions.h"

namespace atb {

// `scores` is indexed by a key's position, and `seen` lies within one chunk.
struct ChunkWeights : ValueProducts {
  // The weights of `keys` that are not seen become zeros. Gives their total.
  ATB_INLINE float to_weights(int64_t row, float* scores, Span keys, Span seen, float peak) const {
    const Span whole = seen.empty() ? Span{keys.begin, keys.begin} : whole_vectors(seen);
    const Vec shift(peak == -kInfinity ? 0 : peak);
    if (value_multiplier.dot == Dot::FLOAT32) {
      clear_around(scores, whole, keys);
      return exponentiate(scores, scores, whole, shift);
    }
    const Span groups{keys.begin / kGroup * kGroup, round_up(keys.end, kGroup)};
    bf16* const first = narrow_weights(row, keys);
    clear_around(first, whole, groups);
    if (weight_terms == 1) return exponentiate(first, scores, whole, shift);
    clear_around(first + chunk, whole, groups);
    const float total = exponentiate(scores, scores, whole, shift);
    split_in_two(first + whole.begin, scores + whole.begin, whole.size());
    return total;
  }

  // A value's scale goes into its weight, but not into the total.
  template <class T>
  ATB_INLINE float exponentiate(T* weights, const float* scores, Span whole, Vec peak) const {
    const float* const values = scores + whole.begin;
    Vec total(0.f);
    const auto weight = [&](auto at) ATB_FORMULA {
      const Vec power = exp_negative(at(values) - peak);
      total += at.pad(power, 0.f);
      return power;
    };
    if (scaled_heads) {
      write(weights + whole.begin, whole.size(),
            [&, scales = value_scales + in_chunk(whole.begin)](auto at)
                ATB_FORMULA { return select(at(values) == -kInfinity, Vec(0.f), weight(at) * at(scales)); });
    } else {
      write(weights + whole.begin, whole.size(), weight);
    }
    return reduce_add(total);
  }

  // Two terms keep 15 bits of a weight. The first falls short, so that both are positive and an infinite value gives
  // no NaN.
  void split_in_two(bf16* first, const float* weights, int64_t n) const {
    write(first, n, [=](auto at) ATB_FORMULA { return at(weights) * (127.f / 128); });
    write(first + chunk, n, [=](auto at) ATB_FORMULA { return at(weights) - at(first); });
  }

  template <class T>
  static ATB_INLINE void clear_around(T* weights, Span kept, Span all) {
    if (all.begin < kept.begin) std::memset(weights + all.begin, 0, (kept.begin - all.begin) * sizeof(T));
    if (kept.end < all.end) std::memset(weights + kept.end, 0, (all.end - kept.end) * sizeof(T));
  }
};

}  // namespace atb
