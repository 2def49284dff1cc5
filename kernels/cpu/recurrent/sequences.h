// Where a recurrent kernel finds each sequence's new tokens and its state.
#pragma once

#include "common/checks.h"

namespace atb {

struct RecurrentSequence {
  int64_t first, end;  // its new tokens
  int64_t row;         // of the state, or -1 for padding
  bool fresh;          // it has no earlier tokens, so its row may hold anything
  int64_t unowned;     // the tokens from `end` up to here belong to no sequence

  bool has_work() const { return row >= 0 && first < end; }
  // The tokens whose results are zeros.
  auto idle_tokens() const { return std::views::iota(row < 0 ? first : end, unowned); }
};

struct RecurrentSequences {
  Tensor query_start_loc, seq_lens, state_ids;
  int64_t tokens;

  // An empty batch counts as one empty sequence, after which the tokens come.
  int64_t count() const { return std::max<int64_t>(seq_lens.size(0), 1); }

  RecurrentSequence operator[](int64_t s) const {
    if (!seq_lens.size(0)) return {0, 0, -1, false, tokens};
    const int64_t first = query_start_loc.integer(s), end = query_start_loc.integer(s + 1);
    return {first, end, state_ids.integer(s), seq_lens.integer(s) == end - first, s + 1 < count() ? end : tokens};
  }

  // `sorted` has room for every id.
  Fault check(int64_t rows, int64_t* sorted) const {
    if (const int64_t start = query_start_loc.integer(0)) return {"query_start_loc", 0, start, "0"};
    if (const Fault fault = check_ends("query_start_loc", query_start_loc, tokens)) return fault;
    int64_t* last = sorted;
    for (int64_t s = 0; s < seq_lens.size(0); ++s) {
      const RecurrentSequence sequence = (*this)[s];
      if (sequence.row == -1) continue;
      if (sequence.row < 0 || sequence.row >= rows) {
        return {"state_ids", s, sequence.row, "a row in [0, {}), or -1 for padding", rows};
      }
      if (const int64_t length = seq_lens.integer(s), added = sequence.end - sequence.first; length < added) {
        return {"seq_lens", s, length, "a length that includes the {} new tokens", added};
      }
      *last++ = sequence.row;
    }
    std::sort(sorted, last);
    const int64_t* const repeated = std::adjacent_find(sorted, last);
    if (repeated == last) return {};
    int64_t s = seq_lens.size(0) - 1;
    while (state_ids.integer(s) != *repeated) --s;
    return {"state_ids", s, *repeated, "a row that no other sequence has"};
  }
};

}  // namespace atb
