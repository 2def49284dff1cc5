// Zeroes, in place, all of a token's scores but those of its best groups of experts.
#include "tiling/group_topk.h"

#include "experts/groups.h"

namespace atb {
namespace {

struct GroupTopk : GroupTopkArguments {
  void run(Block block) const {
    const int64_t groups = scores.size(1), width = scores.size(2);
    const GroupRanking ranking{groups, width, counted, merits, reinterpret_cast<Ranked*>(rank_keys)};
    for (const int64_t t : block.items(tiling)) {
      ranking.for_losers(
          kept, [&](int64_t g) { return widen(scores.row(t, g), width, buffer); },
          [&](int64_t g) { write_zeros(scores.row(t, g), width); });
    }
  }
};

Registered<GroupTopk> registered;

}  // namespace
}  // namespace atb
