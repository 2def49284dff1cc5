// Where attention finds each sequence's queries and keys, in its three layouts, and which keys a query sees.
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
  int64_t index, batch, first_token, queries, first_key, keys;
};

struct Sequences : AttentionArguments {
  // Calls body(sequence, queries) for the part of each sequence that lies within `tokens`.
  // Tokens that belong to no sequence come last, as one with no keys.
  template <class Body>
  void for_sequences(int64_t batch, Span tokens, Body body) const {
    if (!kv_lens) return body(Sequence{batch, batch, 0, q.size(1), 0, k.size(1)}, tokens);
    const bool one_query_each = !q_lens && !query_start_loc;
    int64_t s = one_query_each ? tokens.begin : 0, token = s;
    for (int64_t key = 0; token < tokens.end; ++s) {
      const bool real = s < kv_lens.size(0);
      const Sequence sequence{
          s, 0, token, real ? query_count(s) : tokens.end - token, key, real ? kv_lens.integer(s) : 0};
      const Span queries = Span{tokens.begin - token, tokens.end - token}.within({0, sequence.queries});
      if (!queries.empty()) body(sequence, queries);
      token += sequence.queries, key += sequence.keys;
    }
  }

  int64_t query_count(int64_t s) const {
    if (query_start_loc) return query_start_loc.integer(s + 1) - query_start_loc.integer(s);
    return q_lens ? q_lens.integer(s) : 1;
  }

  // The last query stands at the last key.
  Span visible(const Sequence& sequence, int64_t query) const {
    const int64_t end = causal ? sequence.keys - sequence.queries + query + 1 : sequence.keys;
    return {window ? std::max<int64_t>(end - window, 0) : 0, std::max<int64_t>(end, 0)};
  }

  Span visible(const Sequence& sequence, Span queries) const {
    return {visible(sequence, queries.begin).begin, visible(sequence, queries.end - 1).end};
  }

  // Calls body(positions, row of the first) for each run of `keys` that lies at equal strides in `cache`.
  template <class Body>
  ATB_INLINE void for_pages(Tensor cache, const Sequence& sequence, int64_t head, Span keys, Body body) const {
    if (keys.empty()) return;
    if (!block_table) return body(keys, cache.row(sequence.batch, sequence.first_key + keys.begin, head));
    const int64_t size = cache.size(1);
    for (int64_t page = keys.begin / size; page * size < keys.end; ++page) {
      const Span run = keys.within({page * size, (page + 1) * size});
      body(run, cache.row(block_table.integer(sequence.index, page), run.begin - page * size, head));
    }
  }

  Fault check(Block) const {
    if (const Fault fault = check_queries()) return fault;
    if (const Fault fault = block_table ? Fault{} : check_lengths("seq_len", kv_lens, k.size(1))) return fault;
    for (int64_t s = 0; s < kv_lens.size(0); ++s) {
      const Sequence sequence{s, 0, 0, query_count(s), 0, kv_lens.integer(s)};
      if (const Fault fault = block_table ? check_pages(sequence) : Fault{}) return fault;
      if (mask && mask.stride(2) && sequence.queries > mask.size(2)) {
        return {"query lengths", s, sequence.queries, "at most the mask's {} rows", mask.size(2)};
      }
      if (mask && sequence.keys > mask.size(3)) {
        return {"key lengths", s, sequence.keys, "at most the mask's {} columns", mask.size(3)};
      }
    }
    return {};
  }

  Fault check_queries() const {
    if (!query_start_loc) return check_lengths(block_table ? "query_lens" : "seq_len", q_lens, q.size(1));
    for (int64_t s = 0, previous = 0; s < query_start_loc.size(0); ++s) {
      const int64_t start = query_start_loc.integer(s), limit = s ? q.size(1) : 0;
      if (start < previous) return {"query_start_loc", s, start, "at least {}", previous};
      if (start > limit) return {"query_start_loc", s, start, "at most {}", limit};
      previous = start;
    }
    return {};
  }

  // Only the blocks that some query reads need to exist.
  Fault check_pages(const Sequence& sequence) const {
    const int64_t s = sequence.index, size = k.size(1), room = size * block_table.size(1);
    if (sequence.keys < 0 || sequence.keys > room) {
      return {"seq_lens", s, sequence.keys, "a length from 0 to the block table's {} slots", room};
    }
    if (!sequence.keys || !sequence.queries) return {};
    if (causal && sequence.keys < sequence.queries) {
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
