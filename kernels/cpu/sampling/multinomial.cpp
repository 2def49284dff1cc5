// Each sample is the first index whose running sum reaches its uniform number, or 0 if none does.
#include "tiling/multinomial.h"

namespace atb {
namespace {

struct Multinomial : MultinomialArguments {
  const int64_t n = probs.size(1);

  void run(Block block) const {
    for (const int64_t row : block.items(tiling)) {
      add_up(widen(probs.row(row), n, buffer));
      for (int64_t s = 0; s < out.size(1); ++s) {
        const int64_t place = std::lower_bound(sums, sums + n, *uniform.row(s).as<float>()) - sums;
        *out.row(row, s).as<int32_t>() = place < n ? place : 0;
      }
    }
  }

  // Leaves the largest running sum so far at each index, which can be searched whatever the weights are.
  void add_up(const float* weights) const {
    double total = 0;
    for (int64_t i = 0; i < n; ++i) sums[i] = float(total += weights[i]);
    if (half_sums) {
      const Row halves{as_row(buffer).data, DType::FLOAT16};
      narrow(halves, sums, n);
      widen_into(sums, halves, n);
    }
    float largest = -kInfinity;
    for (int64_t i = 0; i < n; ++i) sums[i] = largest = sums[i] > largest ? sums[i] : largest;
  }
};

Registered<Multinomial> registered;

}  // namespace
}  // namespace atb
