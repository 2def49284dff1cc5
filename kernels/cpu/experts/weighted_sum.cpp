// out[r] = the sum over i of weights[r, i] * parts[r, i], in the order of i.
#include "tiling/weighted_sum.h"

namespace atb {
namespace {

struct WeightedSum : WeightedSumArguments {
  void run(Block block) const {
    const int64_t terms = parts.size(1), n = parts.size(2);
    for (const int64_t r : block.items(tiling)) {
      const float* const shares = widen(weights.row(r), terms, weight_buffer);
      std::fill_n(total, n, 0.f);
      for (int64_t i = 0; i < terms; ++i) {
        const float share = shares[i], *const part = widen(parts.row(r, i), n, buffer);
        write(total, n, [=, total = total](auto at) ATB_FORMULA { return fma(Vec(share), at(part), at(total)); });
      }
      narrow(out.row(r), total, n);
    }
  }
};

Registered<WeightedSum> registered;

}  // namespace
}  // namespace atb
