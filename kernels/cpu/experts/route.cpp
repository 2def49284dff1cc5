// Each token's best experts, and their shares of a softmax over all the experts or over those alone.
#include "tiling/route.h"

#include "common/functions.h"
#include "common/largest.h"

namespace atb {
namespace {

struct Route : RouteArguments {
  void run(Block block) const {
    const int64_t n = logits.size(1), k = experts.size(1);
    Ranked* const ranked = reinterpret_cast<Ranked*>(rank_keys);
    for (const int64_t t : block.items(tiling)) {
      const float* const scores = widen(logits.row(t), n, buffer);
      int32_t* const chosen = experts.row(t).as<int32_t>();
      find_largest(scores, n, k, ranked);
      for (int64_t i = 0; i < k; ++i) best[i] = scores[chosen[i] = ranked[i].index()];
      const float peak = best[0], *const rivals = normalize ? best : scores;
      const float total = sum(normalize ? k : n, [=](auto at) ATB_FORMULA { return exp_negative(at(rivals) - peak); });
      write(weights.row(t), k, [=, best = best](auto at) ATB_FORMULA { return exp_negative(at(best) - peak) / total; });
    }
  }
};

Registered<Route> registered;

}  // namespace
}  // namespace atb
