// Each sample is the first index at which the running sum passes uniform * total.
#include "tiling/multinomial.h"

#include <cmath>

namespace atb {
namespace {

struct Multinomial : MultinomialArguments {
  void run(Block block) const {
    const int64_t n = probs.size(1);
    for (const int64_t row : block.items(tiling)) {
      const float* const weights = widen(probs.row(row), n, buffer);
      double total = 0;
      for (int64_t i = 0; i < n; ++i) sums[i] = total += weights[i];
      const bool negative = maximum(n, [=](auto at) ATB_FORMULA { return -at(weights); }) > 0;
      const bool valid = !negative && total > 0 && std::isfinite(total);
      for (int64_t s = 0; s < out.size(1); ++s) {
        // A draw of exactly 1 still lands on an index with some weight.
        const double target = *uniform.row(row, s).as<float>() * total;
        const auto before = [=](double sum) { return sum <= target && sum < total; };
        *out.row(row, s).as<int32_t>() = valid ? std::partition_point(sums, sums + n, before) - sums : -1;
      }
    }
  }
};

Registered<Multinomial> registered;

}  // namespace
}  // namespace atb
