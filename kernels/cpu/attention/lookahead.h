// Asks memory for the heads that attention reads next, a few at each step of its arithmetic. Asked for at once, they
// would stall the core, and then leave memory idle.
#pragma once

#include "attention/sequences.h"

namespace atb {

class Lookahead {
 public:
  explicit Lookahead(int64_t* room) : ranges_(reinterpret_cast<Range*>(room)) {}

  // A core guesses ahead within each page that it sees being read, so several parts of `keys` take turns.
  void add(const Sequences& sequences, Tensor cache, const Sequence& sequence, int64_t kv_head, Span keys) {
    if (!cache || keys.empty()) return;
    Range *const in_order = ranges_ + count_ + keys.size(), *out = ranges_ + count_;
    const int64_t count = list(in_order, sequences, cache, sequence, kv_head, keys), each = ceil_div(count, kParts);
    for (int64_t first = 0; first < each; ++first) {
      for (int64_t i = first; i < count; i += each) *out++ = in_order[i];
    }
    count_ += count;
  }

  void spread_over(int64_t steps) { pace_ = ceil_div(count_, steps); }

  ATB_INLINE void step() { fetch_up_to(std::min(next_ + pace_, count_)); }

  // Asks for whatever is left.
  void finish() {
    fetch_up_to(count_);
    next_ = count_ = 0;
  }

 private:
  static constexpr int64_t kParts = 4, kRangeBytes = 512;

  struct Range {
    int64_t first_line, end;
  };

  // Small heads that adjoin share a range. Gives the number of ranges.
  static int64_t list(Range* ranges, const Sequences& sequences, Tensor cache, const Sequence& sequence,
                      int64_t kv_head, Span keys) {
    const int64_t bytes = cache.row().bytes(cache.size(3)), stride = cache.row().bytes(cache.stride(1));
    const int64_t together = bytes && stride == bytes ? ceil_div(kRangeBytes, bytes) : 1;
    Range* out = ranges;
    sequences.for_pages(cache, sequence, kv_head, keys, [&](Span run, Row row) ATB_FORMULA {
      int64_t place = intptr_t(row.data);
      for (int64_t left = run.size(); left > 0; left -= together, place += together * stride) {
        *out++ = {place & -64, place + std::min(left, together) * bytes};
      }
    });
    return out - ranges;
  }

  ATB_INLINE void fetch_up_to(int64_t end) {
    for (const Range *range = ranges_ + next_, *const last = ranges_ + end; range < last; ++range) {
      for (int64_t line = range->first_line, stop = range->end; line < stop; line += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
        asm volatile("");  // or GCC drops the loop, as one without effect
      }
    }
    next_ = end;
  }

  Range* ranges_;
  int64_t next_ = 0, count_ = 0, pace_ = 0;
};

}  // namespace atb
