// How a query's products with some keys become its scores: clamp((q . k + key_bias) * scale) + mask.
#pragma once

#include "attention/sequences.h"

namespace atb {

struct Query {
  const Sequence& sequence;
  int64_t index, head;

  int64_t token() const { return sequence.first_token + index; }
};

// `scores` is indexed by a key's position, and `seen` lies within one chunk.
struct Scoring : Sequences {
  // `whole` is `seen`, widened to whole vectors.
  ATB_INLINE void to_scores(float* scores, const Query& query, Span seen, Span whole) const {
    if (key_bias) add_key_bias(scores, query.sequence, seen);
    const Vec factor(query_scales ? scale * *query_scales.row(query.sequence.index, query.index).as<float>() : scale);
    float* const values = scores + whole.begin;
    write(values, whole.size(), [=](auto at) ATB_FORMULA { return at(values) * factor; });
    if (clamps) clamp(values, whole.size());
    if (slopes) add_alibi(scores + seen.begin, query, seen);
    if (mask && query.sequence.masked) apply_mask(scores + seen.begin, mask_row(query, seen.begin), seen.size());
    if (band.tile)
      for_hidden(query.index, seen, [=](Span run) { std::fill_n(scores + run.begin, run.size(), -kInfinity); });
  }

  // Whether the band leaves these queries none of these keys.
  bool out_of_band(Span queries, Span keys) const {
    if (!band.tile) return false;
    int64_t hidden = 0;
    for (int64_t query = queries.begin; query < queries.end; ++query) {
      for_hidden(query, keys, [&](Span run) { hidden += run.size(); });
    }
    return hidden == queries.size() * keys.size();
  }

  // Calls body(positions) for each run of `keys` that is outside the query's band.
  template <class Body>
  void for_hidden(int64_t query, Span keys, Body body) const {
    if (query >= band.queries) return;
    const int64_t own = query % band.tile / band.step;
    for (int64_t key = keys.begin, end = std::min(keys.end, band.keys); key < end;) {
      const int64_t place = key % band.tile, step = place / band.step;
      const int64_t next = std::min(key - place + std::min((step + 1) * band.step, band.tile), end);
      if (step <= own - band.before || step >= own + band.after) body(Span{key, next});
      key = next;
    }
  }

  void add_key_bias(float* scores, const Sequence& sequence, Span seen) const {
    for_pages(key_bias, sequence, 0, seen, [&](Span run, Row first) {
      float* const values = scores + run.begin;
      write(values, run.size(), [=](auto at) ATB_FORMULA { return at(values) + at(first.as<float>()); });
    });
  }

  // Unlike min and max, the comparisons keep a NaN.
  void clamp(float* values, int64_t n) const {
    write(values, n, [=, low = Vec(clamp_min), high = Vec(clamp_max)](auto at) ATB_FORMULA {
      const Vec raised = select(at(values) < low, low, at(values));
      return select(raised > high, high, raised);
    });
  }

  void add_alibi(float* values, const Query& query, Span seen) const {
    const float slope = -std::abs(*slopes.row(query.head).as<float>());
    const int64_t farthest = query.sequence.position(query.index) - seen.begin;
    write(values, seen.size(), [=, root = sqrt_distance](auto at) ATB_FORMULA {
      const Vec distance = float(farthest - at.index) - lane_numbers();
      return fma(root ? sqrt(distance) : distance, Vec(slope), at(values));
    });
  }

  Row mask_row(const Query& query, int64_t key) const {
    const int64_t s = query.sequence.index, position = query.sequence.position(query.index);
    switch (mask_rows) {
      case MaskRows::BY_TOKEN:
        return mask.row(s, query.head, query.token(), key);
      case MaskRows::BY_POSITION:
        return mask.row(s, query.head, position, key);
      case MaskRows::FOLDED:
        return mask.row(s, query.head, position - key / chunk * chunk, key % chunk);
      default:
        return mask.row(s, query.head, query.index, key);
    }
  }

  void apply_mask(float* scores, Row row, int64_t n) const {
    const float* const values = widen(row, n, mask_buffer);
    const Vec if_zero(mask_kind == MaskKind::ZERO_HIDES ? -kInfinity : 0.f);
    const Vec otherwise(mask_kind == MaskKind::ZERO_HIDES ? 0.f : -kInfinity);
    write(scores, n, [=, added = mask_kind == MaskKind::ADDED](auto at) ATB_FORMULA {
      return at(scores) + (added ? at(values) : select(at(values) == 0.f, if_zero, otherwise));
    });
  }
};

}  // namespace atb
