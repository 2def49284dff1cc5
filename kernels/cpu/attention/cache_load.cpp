// Reads sequences out of a paged cache, one after another.
#include "tiling/cache_load.h"

#include "common/checks.h"

namespace atb {
namespace {

struct CacheLoad : CacheLoadArguments {
  const int64_t size = key_cache.size(1), sequences = block_table.size(0);

  int64_t length(int64_t s) const { return totals ? lengths.integer(s + 1) - lengths.integer(s) : lengths.integer(s); }
  int64_t first_page(int64_t s) const { return starts ? starts.integer(s) / size : 0; }

  Fault check(Block) const {
    if (totals && lengths.integer(0)) return {"lens", 0, lengths.integer(0), "running totals from {}", 0};
    if (const Fault fault = (totals ? check_ends : check_lengths)("lens", lengths, key.size(0))) return fault;
    for (int64_t s = 0; s < sequences; ++s) {
      if (const Fault fault = length(s) ? check_pages(s) : Fault{}) return fault;
    }
    return {};
  }

  Fault check_pages(int64_t s) const {
    const int64_t pages = block_table.size(1), start = starts ? starts.integer(s) : 0;
    if (start < 0 || first_page(s) > pages)
      return {"seq_starts", s, start, "one of the block table's {} slots", pages * size};
    const int64_t room = (pages - first_page(s)) * size;
    if (length(s) > room) return {"lens", s, length(s), "at most the {} slots that the block table has left", room};
    for (int64_t page = first_page(s); page < first_page(s) + ceil_div(length(s), size); ++page) {
      const int64_t id = block_table.integer(s, page);
      if (id < 0 || id >= key_cache.size(0))
        return {"block_tables", s * pages + page, id, "a block in [0, {})", key_cache.size(0)};
    }
    return {};
  }

  void run(Block block) const {
    int64_t s = 0, first = 0;
    for (const int64_t t : block.items(tiling)) {
      while (s < sequences && t >= first + length(s)) first += length(s++);
      if (s == sequences) return;
      const int64_t page = block_table.integer(s, first_page(s) + (t - first) / size), line = (t - first) % size;
      for (const auto& [out, cache] : {std::pair{key, key_cache}, std::pair{value, value_cache}}) {
        for (int64_t h = 0; h < out.size(1); ++h) convert(out.row(t, h), cache.row(page, line, h), out.size(2), buffer);
      }
    }
  }
};

Registered<CacheLoad> registered;

}  // namespace
}  // namespace atb
