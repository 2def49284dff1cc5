// Divides each sequence's keys into those of its shared prefix and its own.
#include "tiling/relay_tables.h"

namespace atb {
namespace {

struct RelayTables : RelayTablesArguments {
  int64_t shared(int64_t s) const { return share_map.integer(s) < 0 ? 0 : share_len.integer(share_map.integer(s)); }

  Fault check(Block) const {
    for (int64_t s = 0; s < kv_len.size(0); ++s) {
      const int64_t prefix = share_map.integer(s), keys = kv_len.integer(s);
      if (seq_len.integer(s) != 1) return {"seq_len", s, seq_len.integer(s), "{} query for each sequence", 1};
      if (prefix < -1 || prefix >= share_len.size(0))
        return {"share_map", s, prefix, "-1, or a prefix below {}", share_len.size(0)};
      if (shared(s) < 0 || shared(s) > most_shared)
        return {"share_len", prefix, shared(s), "a length from 0 to {}", most_shared};
      if (keys < shared(s)) return {"kv_len", s, keys, "a length that includes the {} shared keys", shared(s)};
      if (keys > shared(s) + most_own) return {"kv_len", s, keys, "at most {}", shared(s) + most_own};
    }
    return {};
  }

  void run(Block) const {
    for (int64_t s = 0; s < kv_len.size(0); ++s) {
      *out.row(0, s).as<int64_t>() = share_map.integer(s);
      *out.row(1, s).as<int64_t>() = shared(s);
      *out.row(2, s).as<int64_t>() = 1;
      *out.row(3, s).as<int64_t>() = kv_len.integer(s) - shared(s);
    }
  }
};

Registered<RelayTables> registered;

}  // namespace
}  // namespace atb
