// How a query's products with some keys become its scores: clamp(cap((q . k + key_bias) * scale)) + mask.
#pragma once

#include <utility>

#include "attention/sequences.h"
#include "common/functions.h"

namespace atb {

struct Query {
  const Sequence& sequence;
  int64_t index, head;

  int64_t token() const { return sequence.first_token + index; }
};

// `scores` is indexed by a key's position, and `seen` lies within one chunk.
struct KeyScores : Sequences {
  const Band& band = scoring.band;

  // Whole vectors at fixed positions keep the order of a sum the same for every tiling.
  static Span whole_vectors(Span seen) {
    return {seen.begin & -(2 * kLanes), (seen.end + 2 * kLanes - 1) & -(2 * kLanes)};
  }

  // A chunk's length is a power of two.
  int64_t in_chunk(int64_t position) const { return position & (chunk - 1); }

  // The rest of the whole vectors becomes minus infinity. Gives the largest score.
  ATB_INLINE float to_scores(float* scores, const Query& query, Span seen) const {
    Vec factor(query_scales ? scoring.scale * *query_scales.row(query.sequence.index, query.index).as<float>()
                            : scoring.scale);
    if (key_bias) add_key_bias(scores, query.sequence, seen);
    if (scoring.soft_cap) squash(scores, seen, std::exchange(factor, Vec(scoring.soft_cap)));
    if (scoring.clamps || slopes || band.tile) apply_rare_modes(scores, query, seen, std::exchange(factor, Vec(1.f)));
    if (mask && query.sequence.masked) return scale_and_mask(scores, seen, factor, mask_row(query, seen.begin));

    const Span whole = whole_vectors(seen);
    float* const values = scores + whole.begin;
    const auto scaled = [=](auto at) ATB_FORMULA { return at(values) * factor; };
    if (seen.size() == whole.size()) return write_scores(values, whole.size(), scaled);
    const Vec first(float(seen.begin - whole.begin)), end(float(seen.end - whole.begin));
    return write_scores(values, whole.size(), [=](auto at) ATB_FORMULA {
      const Vec place = lane_numbers() + float(at.index);
      return select((place >= first) & (place < end), scaled(at), Vec(-kInfinity));
    });
  }

  // Gives the largest.
  template <class Formula>
  static ATB_INLINE float write_scores(float* values, int64_t n, Formula formula) {
    return maximum(n, [=](auto at) ATB_FORMULA {
      const Vec score = formula(at);
      at.put(values, score);
      return score;
    });
  }

  // All of the soft cap but its last product.
  void squash(float* scores, Span seen, Vec factor) const {
    const Span whole = whole_vectors(seen);
    float* const values = scores + whole.begin;
    write(values, whole.size(),
          [=, inward = factor / scoring.soft_cap](auto at) ATB_FORMULA { return quick_tanh(at(values) * inward); });
  }

  void apply_rare_modes(float* scores, const Query& query, Span seen, Vec factor) const {
    const Span whole = whole_vectors(seen);
    float* const values = scores + whole.begin;
    write(values, whole.size(), [=](auto at) ATB_FORMULA { return at(values) * factor; });
    if (scoring.clamps) clamp(values, whole.size());
    if (slopes) add_alibi(scores + seen.begin, query, seen);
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
    write(values, n, [=, low = Vec(scoring.clamp_min), high = Vec(scoring.clamp_max)](auto at) ATB_FORMULA {
      const Vec raised = select(at(values) < low, low, at(values));
      return select(raised > high, high, raised);
    });
  }

  void add_alibi(float* values, const Query& query, Span seen) const {
    const float slope = -std::abs(*slopes.row(query.head).as<float>());
    const int64_t farthest = query.sequence.position(query.index) - seen.begin;
    write(values, seen.size(), [=, root = scoring.sqrt_distance](auto at) ATB_FORMULA {
      const Vec distance = float(farthest - at.index) - lane_numbers();
      return fma(root ? sqrt(distance) : distance, Vec(slope), at(values));
    });
  }

  Row mask_row(const Query& query, int64_t key) const {
    const int64_t s = query.sequence.index, position = query.sequence.position(query.index);
    switch (scoring.mask_rows) {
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

  ATB_INLINE float scale_and_mask(float* scores, Span seen, Vec factor, Row row) const {
    const Span whole = whole_vectors(seen);
    std::fill(scores + whole.begin, scores + seen.begin, -kInfinity);
    std::fill(scores + seen.end, scores + whole.end, -kInfinity);
    float* const values = scores + seen.begin;
    const auto with = [&](auto bias) ATB_FORMULA {
      return write_scores(values, seen.size(), [=](auto at) ATB_FORMULA { return at(values) * factor + bias(at); });
    };
    const Vec if_zero(scoring.mask_kind == MaskKind::ZERO_HIDES ? -kInfinity : 0.f);
    const Vec otherwise(scoring.mask_kind == MaskKind::ZERO_HIDES ? 0.f : -kInfinity);
    const auto with_flags = [&](const auto* flags) ATB_FORMULA {
      return with([=](auto at) ATB_FORMULA { return select(at(flags) == 0.f, if_zero, otherwise); });
    };
    if (row.dtype == DType::BOOL) return with_flags(row.as<int8_t>());
    const float* const wide = widen(row, seen.size(), mask_buffer);
    return scoring.mask_kind == MaskKind::ADDED ? with([=](auto at) ATB_FORMULA { return at(wide); })
                                                : with_flags(wide);
  }
};

}  // namespace atb
