// cache[layer, b, token_offset[b] - seq_len[b] : token_offset[b]] = sequence b's rows, and table[b] = their block.
#include "tiling/layer_cache.h"

#include "common/checks.h"

namespace atb {
namespace {

struct LayerCache : LayerCacheArguments {
  bool runs(int64_t b) const { return !running || running.integer(b); }
  int64_t kept(int64_t end) const { return ring ? std::min(end, ring) : end; }

  Fault check(Block) const {
    if (const Fault fault = check_indices("layer_id", layer_id, cache_k.size(0))) return fault;
    if (const Fault fault = check_lengths("seq_len", seq_len, tokens)) return fault;
    for (int64_t b = 0; b < seq_len.size(0); ++b) {
      const int64_t count = seq_len.integer(b), end = token_offset.integer(b);
      if (ring && count > 1) return {"seq_len", b, count, "at most {} new token, as the cache is a ring", 1};
      if (count > most_queries) return {"seq_len", b, count, "at most the mask's {} rows", most_queries};
      if (!runs(b)) continue;
      if (end < count) return {"token_offset", b, end, "a length that includes the {} new tokens", count};
      if (kept(end) > most_keys)
        return {"token_offset", b, end, "at most {}, to fit the cache and the mask", most_keys};
    }
    return {};
  }

  void run(Block block) const {
    const auto sequences = block.items(tiling);
    const int64_t layer = layer_id ? layer_id.integer(0) : 0;
    int64_t token = 0;
    for (int64_t b = 0; b < sequences.front(); ++b) token += seq_len.integer(b);
    for (const int64_t b : sequences) {
      const int64_t end = token_offset.integer(b), count = seq_len.integer(b);
      *table.row(b).as<int64_t>() = layer * table.size(0) + b;
      if (key_counts) *key_counts.row(b).as<int64_t>() = kept(end);
      for (int64_t i = 0; k && runs(b) && i < count; ++i) {
        const int64_t position = end - count + i, row = ring ? position % ring : position;
        convert(cache_k.row(layer, b, row), k.row(token + i), k.size(1), buffer);
        if (v) convert(cache_v.row(layer, b, row), v.row(token + i), v.size(1), buffer);
      }
      token += count;
    }
  }
};

Registered<LayerCache> registered;

}  // namespace
}  // namespace atb
