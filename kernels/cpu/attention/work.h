// A share of attention's work, and how it reads the caches.
#pragma once

#include "attention/lookahead.h"
#include "attention/scaled_heads.h"
#include "attention/scoring.h"
#include "matmul/wakefulness.h"

namespace atb {

struct AttentionWork : KeyScores {
  const int64_t width = q.size(3), rope_width = q_rope ? q_rope.size(3) : 0;
  const int64_t value_width = out.size(3), padded = round_up(value_width, kPanel);
  mutable Lookahead lookahead{upcoming_heads};
  mutable Wakefulness wakefulness{};

  // Some queries of one sequence, and some of the heads that share one KV head. The rows go by query, then by head.
  struct Work {
    Sequence sequence;
    Span queries, heads;
    int64_t kv_head, rows;
    Span keys, chunks;
  };

  // Between two steps of the arithmetic, gives memory and the matrix unit something to do.
  ATB_INLINE void keep_busy() const {
    wakefulness.nudge();
    lookahead.step();
  }

  // Calls body(row, query).
  template <class Body>
  ATB_INLINE void for_rows(const Work& work, Body body) const {
    for (int64_t index = work.queries.begin, row = 0; index < work.queries.end; ++index) {
      for (int64_t head = work.heads.begin; head < work.heads.end; ++head)
        body(row++, Query{work.sequence, index, head});
    }
  }

  // A row of the chunk that holds `keys`, indexed by position.
  float* scores_of(int64_t row, Span keys) const {
    return score_buffer + row * score_stride - (keys.begin - in_chunk(keys.begin));
  }

  static Row row_of(Tensor x, const Query& query) { return x.row(query.sequence.batch, query.token(), query.head); }

  static float number_at(Tensor vector, int64_t i) { return *vector.row(i).as<float>(); }

  static void note_places(const std::byte** places, const std::byte* first, int64_t step, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) places[i] = first + i * step;
  }

  // Those of a chunk's heads, each at its place in the chunk.
  void read_scales(float* scales, Tensor cache, const Work& work, Span keys, int64_t depth) const {
    for_pages(cache, work.sequence, work.kv_head, keys, [&](Span run, Row row) {
      float* const first = scales + in_chunk(run.begin);
      for (int64_t i = 0, step = cache.stride(1), n = run.size(); i < n; ++i)
        first[i] = scale_of(row.data + i * step, depth);
    });
  }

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
