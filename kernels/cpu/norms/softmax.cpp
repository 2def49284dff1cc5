// out = exp(x - max(x)) / sum(exp(x - max(x))), along each row.
#include "tiling/softmax.h"

#include "common/functions.h"

namespace atb {
namespace {

struct Softmax : SoftmaxArguments {
  void run(Block block) const {
    const int64_t n = x.size(1);
    float* const weights = buffer;
    for (const int64_t row : block.items(tiling)) {
      const float* const values = widen(x.row(row), n, weights);
      const float peak = maximum(n, [=](auto at) ATB_FORMULA { return at(values); });
      const float total = sum(n, [=](auto at) ATB_FORMULA {
        const Vec weight = exp_negative(at(values) - peak);
        at.put(weights, weight);
        return weight;
      });
      const float share = 1 / total;
      write(out.row(row), n, [=](auto at) ATB_FORMULA { return at(weights) * share; });
    }
  }
};

Registered<Softmax> registered;

}  // namespace
}  // namespace atb
