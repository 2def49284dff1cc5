// A stable sort of the tokens' choices by expert. Choices of experts that are not kept are dropped.
#include "tiling/gating.h"

#include "common/checks.h"

namespace atb {
namespace {

struct Gating : GatingArguments {
  Fault check(Block) const {
    for (int64_t i = 0; i < positions.size(0); ++i) {
      if (positions.integer(i) != i) return {"positions", i, positions.integer(i), "{}, counting from 0", i};
    }
    return check_indices("experts", experts, expert_count);
  }

  void run(Block) const {
    const int64_t n = experts.size(0);
    std::fill_n(counts, expert_count, 0);
    std::fill_n(next, expert_count, -1);
    for (int64_t i = 0; i < n; ++i) ++counts[experts.integer(i)];

    int32_t total = 0;
    for (int64_t e = 0; e < kept.size; ++e) {
      next[kept[e]] = total;
      total += counts[kept[e]];
      if (e < cum_sum.size(0)) visit_integers(cum_sum.row(e), [=](auto* end) { *end = total; });
    }
    if (valid_count) *valid_count.row().as<int32_t>() = total;

    write_zeros(token_index.row(total), n - total);
    write_zeros(original_index.row(total), n - total);
    for (int64_t i = 0; i < n; ++i) {
      int32_t& place = next[experts.integer(i)];
      if (place < 0) continue;
      *token_index.row(place).as<int32_t>() = i / choices;
      *original_index.row(place++).as<int32_t>() = i;
    }
  }
};

Registered<Gating> registered;

}  // namespace
}  // namespace atb
