// Writes each head of each sequence to rows of its own in the caches, leaving out a stretch of its tokens.
#include "tiling/compressed_cache.h"

#include "common/checks.h"

namespace atb {
namespace {

struct CompressedCache : CompressedCacheArguments {
  const int64_t heads = key.size(1), size = key_cache.size(1);

  // Of a head's `length` tokens, `count` from `first` on are left out.
  struct Gap {
    int64_t length, first, count;
    bool averaged;

    int64_t rows() const { return length - count + averaged; }
  };

  Gap gap_of(int64_t i) const {
    const int64_t length = seq_len.integer(i / heads), win = wins.integer(i);
    if (!offsets) return {length, 0, length - std::min(win, length), false};
    if (offsets.integer(i) == -1) return {length, 0, 0, false};
    return {length, offsets.integer(i), win, keeps_mean && win > 0};
  }

  Fault check(Block) const {
    if (const Fault fault = check_lengths("seq_len", seq_len, key.size(0))) return fault;
    int64_t count = 0;
    for (int64_t i = 0; i < slots.size(0); ++i) {
      if (slots.integer(i) < 0) continue;
      if (const Fault fault = check_run(i)) return fault;
      if (gap_of(i).rows()) order[count++] = i;
    }
    std::sort(order, order + count, [&](int64_t a, int64_t b) { return slots.integer(a) < slots.integer(b); });
    for (int64_t j = 1; j < count; ++j) {
      const int64_t slot = slots.integer(order[j]), free = slots.integer(order[j - 1]) + gap_of(order[j - 1]).rows();
      if (slot < free) return {"slots", order[j], slot, "at least {}, where the rows of another head end", free};
    }
    return {};
  }

  Fault check_run(int64_t i) const {
    if (wins.integer(i) < 0) return {"wins", i, wins.integer(i), "at least {}", 0};
    const Gap gap = gap_of(i);
    if (gap.first < 0 || gap.first > gap.length) return {"offset_index", i, gap.first, "from -1 to {}", gap.length};
    if (gap.count > gap.length - gap.first)
      return {"wins", i, gap.count, "at most the {} tokens left", gap.length - gap.first};
    if (slots.integer(i) <= key_cache.size(0) * size - gap.rows()) return {};
    return {"slots", i, slots.integer(i), "a slot with room for {} rows", gap.rows()};
  }

  void run(Block block) const {
    int64_t s = 0, token = 0;
    for (const int64_t i : block.items(tiling)) {
      while (s < i / heads) token += seq_len.integer(s++);
      if (slots.integer(i) < 0) continue;
      store_head(key, key_cache, i, token);
      if (value) store_head(value, value_cache, i, token);
    }
  }

  void store_head(Tensor in, Tensor cache, int64_t i, int64_t token) const {
    const Gap gap = gap_of(i);
    const int64_t head = i % heads, width = in.size(2);
    int64_t slot = slots.integer(i);
    const auto append = [&](Row row) { convert(cache.row(slot / size, slot % size), row, width, buffer), ++slot; };
    for (int64_t t = 0; t < gap.first; ++t) append(in.row(token + t, head));
    if (gap.averaged) append(mean_of(in, token + gap.first, gap.count, head));
    for (int64_t t = gap.first + gap.count; t < gap.length; ++t) append(in.row(token + t, head));
  }

  Row mean_of(Tensor in, int64_t first, int64_t count, int64_t head) const {
    const int64_t width = in.size(2);
    float* const total = mean;
    std::fill_n(total, width, 0.f);
    for (int64_t t = first; t < first + count; ++t) {
      const float* const values = widen(in.row(t, head), width, buffer);
      write(total, width, [=](auto at) ATB_FORMULA { return at(total) + at(values); });
    }
    write(total, width, [=](auto at) ATB_FORMULA { return at(total) / float(count); });
    return as_row(total);
  }
};

Registered<CompressedCache> registered;

}  // namespace
}  // namespace atb
