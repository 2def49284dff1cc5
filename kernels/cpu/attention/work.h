// A share of attention's work, and how it reads the caches.
#pragma once

#include "attention/scoring.h"

namespace atb {

struct AttentionWork : Scoring {
  const int64_t width = q.size(3), rope_width = q_rope ? q_rope.size(3) : 0;
  const int64_t value_width = out.size(3), padded = round_up(value_width, kPanel);

  // Some queries of one sequence, and some of the heads that share one KV head. The rows go by query, then by head.
  struct Work {
    Sequence sequence;
    Span queries, heads;
    int64_t kv_head, rows;
    Span keys, chunks;
  };

  // Calls body(row, query).
  template <class Body>
  ATB_INLINE void for_rows(const Work& work, Body body) const {
    for (int64_t index = work.queries.begin, row = 0; index < work.queries.end; ++index) {
      for (int64_t head = work.heads.begin; head < work.heads.end; ++head)
        body(row++, Query{work.sequence, index, head});
    }
  }

  static Row row_of(Tensor x, const Query& query) { return x.row(query.sequence.batch, query.token(), query.head); }

  static float number_at(Tensor vector, int64_t i) { return *vector.row(i).as<float>(); }

  // A head of a cache is one row of values or, in the NZ layout, several pieces.
  static bool is_plain(Tensor cache) { return is_float(cache.dtype()) && cache.rank() == 4; }

  // n values of a head, from `first` on, which begins a piece.
  static void widen_head(float* buffer, Tensor cache, Row head, int64_t first, int64_t n) {
    if (cache.rank() == 4) return widen_into(buffer, head + first, n);
    const int64_t piece = cache.size(4);
    for (int64_t i = 0; i < n; i += piece) widen_into(buffer + i, head + (first + i) / piece * cache.stride(3), piece);
  }
};

}  // namespace atb
