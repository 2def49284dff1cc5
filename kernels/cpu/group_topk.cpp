// Zeroes, in place, all of a token's scores but those of its best groups of experts.
#include "tiling/group_topk.h"

#include "common/ranking.h"

namespace atb {
namespace {

struct GroupTopk : GroupTopkArguments {
  void run(Block block) const {
    const int64_t groups = scores.size(1), width = scores.size(2);
    float *const buffer = block.take(width), *const merits = block.take(groups);
    int32_t* const order = block.take<int32_t>(groups + width);
    for (const int64_t t : block.items(tiling)) {
      for (int64_t g = 0; g < groups; ++g) {
        const float* const values = widen(scores.row(t, g), width, buffer);
        rank_best(values, width, counted, order);
        merits[g] = std::accumulate(order, order + counted, 0.f, [=](float sum, int32_t i) { return sum + values[i]; });
      }
      rank_best(merits, groups, kept, order);
      for (int64_t i = kept; i < groups; ++i) write_zeros(scores.row(t, order[i]), width);
    }
  }
};

Registered<GroupTopk> registered;

}  // namespace
}  // namespace atb
