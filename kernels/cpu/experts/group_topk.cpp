// Zeroes, in place, all of a token's scores but those of its best groups of experts.
#include "tiling/group_topk.h"

#include "common/largest.h"

namespace atb {
namespace {

struct GroupTopk : GroupTopkArguments {
  void run(Block block) const {
    const int64_t groups = scores.size(1), width = scores.size(2);
    Ranked* const ranked = reinterpret_cast<Ranked*>(rank_keys);
    for (const int64_t t : block.items(tiling)) {
      for (int64_t g = 0; g < groups; ++g) {
        const float* const values = widen(scores.row(t, g), width, buffer);
        find_largest(values, width, counted, ranked);
        merits[g] = 0;
        for (int64_t i = 0; i < counted; ++i) merits[g] += values[ranked[i].index()];
      }
      find_largest(merits, groups, groups, ranked);
      for (int64_t i = kept; i < groups; ++i) write_zeros(scores.row(t, ranked[i].index()), width);
    }
  }
};

Registered<GroupTopk> registered;

}  // namespace
}  // namespace atb
