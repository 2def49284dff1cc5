// cache[slot / block size, slot % block size] = the token's heads.
#include "tiling/reshape_and_cache.h"

#include "attention/scaled_heads.h"
#include "common/checks.h"

namespace atb {
namespace {

struct ReshapeAndCache : ReshapeAndCacheArguments {
  Fault check(Block) const { return check_slots(slots, key_cache, sorted_slots); }

  void run(Block block) const {
    for (const int64_t t : block.items(tiling)) {
      const int64_t slot = slots.integer(t);
      if (slot < 0) continue;
      const int64_t page = slot / key_cache.size(1), line = slot % key_cache.size(1);
      for (int64_t h = 0; h < key.size(1); ++h) {
        cache_head(key_cache.row(page, line, h), key.row(t, h), key.size(2), buffer);
        if (value) cache_head(value_cache.row(page, line, h), value.row(t, h), value.size(2), buffer);
      }
    }
  }
};

Registered<ReshapeAndCache> registered;

}  // namespace
}  // namespace atb
