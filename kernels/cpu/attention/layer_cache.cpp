// cache[layer, b, token_offset[b] - seq_len[b] : token_offset[b]] = sequence b's rows, and table[b] = their block.
#include "tiling/layer_cache.h"

#include "common/checks.h"

namespace atb {
namespace {

struct LayerCache : LayerCacheArguments {
  Fault check(Block) const {
    if (const Fault fault = check_indices("layer_id", layer_id, cache_k.size(0))) return fault;
    if (const Fault fault = check_lengths("seq_len", seq_len, tokens)) return fault;
    for (int64_t b = 0; b < seq_len.size(0); ++b) {
      const int64_t count = seq_len.integer(b), end = token_offset.integer(b);
      if (end < count) return {"token_offset", b, end, "a length that includes the {} new tokens", count};
      if (end > most_keys) return {"token_offset", b, end, "at most {}, to fit the cache and the mask", most_keys};
      if (count > most_queries) return {"seq_len", b, count, "at most the mask's {} rows", most_queries};
    }
    return {};
  }

  void run(Block block) const {
    const auto sequences = block.items(tiling);
    const int64_t layer = layer_id.integer(0);
    int64_t token = 0;
    for (int64_t b = 0; b < sequences.front(); ++b) token += seq_len.integer(b);
    for (const int64_t b : sequences) {
      *table.row(b).as<int64_t>() = layer * table.size(0) + b;
      const int64_t end = token_offset.integer(b);
      for (int64_t position = end - seq_len.integer(b); k && position < end; ++position, ++token) {
        convert(cache_k.row(layer, b, position), k.row(token), k.size(1), buffer);
        convert(cache_v.row(layer, b, position), v.row(token), v.size(1), buffer);
      }
    }
  }
};

Registered<LayerCache> registered;

}  // namespace
}  // namespace atb
