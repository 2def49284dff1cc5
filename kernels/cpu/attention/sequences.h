// Where attention finds each sequence's queries and keys, in each of its layouts, and which keys a query sees.
#pragma once

#include "common/checks.h"
#include "tiling/attention.h"

namespace atb {

struct Span {
  int64_t begin, end;

  bool empty() const { return begin >= end; }
  int64_t size() const { return end - begin; }
  Span within(Span other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

struct Sequence {
  int64_t index = 0, batch = 0, first_token = 0, queries = 0;
  int64_t key_row = 0;  // of the block table or, without one, of k and v
  int64_t first_key = 0, keys = 0;
  bool masked = true;  // by the mask, and by causality

  // The last query stands at the last key.
  int64_t position(int64_t query) const { return keys - queries + query; }
};

struct Sequences : AttentionArguments {
  const int64_t tables_each = tables_by_head ? k.size(2) : 1;

  // Calls body(sequence, queries) for the part of each sequence that lies within `tokens`.
  // Tokens that belong to no sequence come last, as one with no keys.
  template <class Body>
  void for_sequences(int64_t batch, int64_t kv_head, Span tokens, Body body) const {
    if (!kv_lens) return body(Sequence{batch, batch, 0, q.size(1), batch, 0, k.size(1)}, tokens);
    const bool one_query_each = !q_lens && !query_start_loc;
    const int64_t end = padded_queries ? batch + 1 : sequence_count();
    int64_t token = one_query_each ? tokens.begin : 0;
    for (int64_t s = padded_queries ? batch : token, key = 0; token < tokens.end; ++s) {
      Sequence sequence = s < end ? sequence_at(s, kv_head) : Sequence{.queries = tokens.end - token};
      sequence.batch = batch, sequence.first_token = token;
      if (!padded_keys && !block_table) sequence.key_row = 0, sequence.first_key = key;
      const Span queries = Span{tokens.begin - token, tokens.end - token}.within({0, sequence.queries});
      if (!queries.empty()) body(sequence, queries);
      token += sequence.queries, key += sequence.keys;
    }
  }

  int64_t sequence_count() const { return tables_by_head ? kv_lens.size(0) / tables_each : kv_lens.size(0); }

  Sequence sequence_at(int64_t s, int64_t kv_head) const {
    const int64_t row = tables_by_head ? s * tables_each + kv_head : s;
    return {.index = s,
            .queries = query_count(s),
            .key_row = row,
            .keys = !running || running.integer(s) ? kv_lens.integer(row) : 0,
            .masked = !masked || masked.integer(s)};
  }

  int64_t query_count(int64_t s) const {
    if (query_start_loc) return query_start_loc.integer(s + 1) - query_start_loc.integer(s);
    return q_lens ? q_lens.integer(s) : 1;
  }

  Span visible(const Sequence& sequence, int64_t query) const {
    const int64_t own = scoring.top_left ? query : sequence.position(query);
    if (!scoring.causal || !sequence.masked) return {0, sequence.keys};
    const int64_t begin = scoring.window ? own + 1 - scoring.window : 0, end = own + 1 + scoring.window_after;
    return {std::max<int64_t>(begin, 0), std::clamp<int64_t>(end, 0, sequence.keys)};
  }

  Span visible(const Sequence& sequence, Span queries) const {
    return {visible(sequence, queries.begin).begin, visible(sequence, queries.end - 1).end};
  }

  // Calls body(positions, row of the first) for each run of `keys` that lies at equal strides in `cache`.
  template <class Body>
  ATB_INLINE void for_pages(Tensor cache, const Sequence& sequence, int64_t head, Span keys, Body body) const {
    if (keys.empty()) return;
    if (!block_table) return body(keys, cache.row(sequence.key_row, sequence.first_key + keys.begin, head));
    const int64_t size = cache.size(1);
    for (int64_t page = keys.begin / size; page * size < keys.end; ++page) {
      const Span run = keys.within({page * size, (page + 1) * size});
      body(run, cache.row(block_table.integer(sequence.key_row, page), run.begin - page * size, head));
    }
  }

  Fault check(Block) const {
    if (const Fault fault = check_queries()) return fault;
    if (const Fault fault = block_table ? Fault{} : check_counts("seq_len", kv_lens, k, padded_keys)) return fault;
    for (int64_t row = 0; row < kv_lens.size(0); ++row) {
      const Sequence sequence = sequence_at(row / tables_each, row % tables_each);
      if (const Fault fault = block_table ? check_pages(sequence) : Fault{}) return fault;
      if (const Fault fault = mask && sequence.masked ? check_mask(sequence) : Fault{}) return fault;
      if (query_scales && query_scales.stride(1) && sequence.queries > query_scales.size(1)) {
        return {"query lengths", row, sequence.queries, "at most logn's {} positions", query_scales.size(1)};
      }
    }
    return {};
  }

  // Padded sequences have the tokens of `x` each, and packed ones between them.
  static Fault check_counts(const char* name, Tensor counts, Tensor x, bool padded) {
    if (!padded) return check_lengths(name, counts, x.size(1));
    for (int64_t s = 0; s < counts.size(0); ++s) {
      const int64_t count = counts.integer(s);
      if (count < 0 || count > x.size(1)) return {name, s, count, "a length from 0 to {}", x.size(1)};
    }
    return {};
  }

  Fault check_queries() const {
    if (!query_start_loc) return check_counts(block_table ? "query_lens" : "seq_len", q_lens, q, padded_queries);
    for (int64_t s = 0, previous = 0; s < query_start_loc.size(0); ++s) {
      const int64_t start = query_start_loc.integer(s), limit = s ? q.size(1) : 0;
      if (start < previous) return {"query_start_loc", s, start, "at least {}", previous};
      if (start > limit) return {"query_start_loc", s, start, "at most {}", limit};
      previous = start;
    }
    return {};
  }

  Fault check_mask(const Sequence& sequence) const {
    const int64_t s = sequence.index, rows = mask.size(2), columns = mask.size(3);
    if (scoring.mask_rows == MaskRows::BY_POSITION || scoring.mask_rows == MaskRows::FOLDED) {
      if (sequence.keys > rows) return {"key lengths", s, sequence.keys, "at most the mask's {} rows", rows};
    } else if (mask.stride(2) && sequence.queries > rows) {
      return {"query lengths", s, sequence.queries, "at most the mask's {} rows", rows};
    }
    if (scoring.mask_rows == MaskRows::FOLDED || sequence.keys <= columns) return {};
    return {"key lengths", s, sequence.keys, "at most the mask's {} columns", columns};
  }

  // Only the blocks that some query reads need to exist.
  Fault check_pages(const Sequence& sequence) const {
    const int64_t s = sequence.key_row, size = k.size(1), room = size * block_table.size(1);
    if (sequence.keys < 0 || sequence.keys > room) {
      return {"seq_lens", s, sequence.keys, "a length from 0 to the block table's {} slots", room};
    }
    if (!sequence.keys || !sequence.queries) return {};
    const bool among_keys = sequence.masked && (scoring.causal || scoring.mask_rows == MaskRows::BY_POSITION);
    if (among_keys && sequence.keys < sequence.queries) {
      return {"seq_lens", s, sequence.keys, "a length that includes the {} new tokens", sequence.queries};
    }
    const Span keys = visible(sequence, Span{0, sequence.queries});
    for (int64_t page = keys.begin / size; page * size < keys.end; ++page) {
      const int64_t id = block_table.integer(s, page);
      if (id < 0 || id >= k.size(0)) {
        return {"block_table", s * block_table.size(1) + page, id, "a block in [0, {})", k.size(0)};
      }
    }
    return {};
  }
};

}  // namespace atb
