// accum[g] += x[:, begin:end] @ weight[begin:end], where the groups cut the reduction.
#include "tiling/grouped_accumulate.h"

#include "common/checks.h"
#include "matmul/matmul.h"

namespace atb {
namespace {

struct GroupedAccumulate : GroupedAccumulateArguments {
  Fault check(Block) const { return check_ends("ends", ends, x.size(1)); }

  void run(Block block) const {
    const int64_t row_blocks = ceil_div(accum.size(1), block_rows), panels = ceil_div(accum.size(2), kPanel);
    for (const int64_t item : block.items(tiling)) {
      accumulate(item / panels / row_blocks, item / panels % row_blocks * block_rows, item % panels * kPanel);
    }
  }

  void accumulate(int64_t group, int64_t first, int64_t column) const {
    const int64_t begin = group ? ends.integer(group - 1) : 0, end = ends.integer(group);
    const int64_t rows = std::min(block_rows, accum.size(1) - first), n = std::min(kPanel, accum.size(2) - column);
    for (int64_t k = begin; k < end; k += slab) {
      const int64_t depth = std::min(slab, end - k);
      for (int64_t r = 0; r < rows; ++r)
        prepare(multiplier.dot, activations + r * row_bytes, x.row(first + r, k), depth);
      const auto line = [&](int64_t i) { return weight.row(k + i, column); };
      multiply({multiplier, activations, row_bytes, rows, depth},
               stack_into_panel(line, depth, weight.dtype(), n, panel_buffer), {sums, kPanel, k > begin});
    }
    for (int64_t r = 0; r < rows && begin < end; ++r) {
      float* const total = accum.row(group, first + r, column).as<float>();
      write(total, n, [=, product = sums + r * kPanel](auto at) ATB_FORMULA { return at(total) + at(product); });
    }
  }
};

Registered<GroupedAccumulate> registered;

}  // namespace
}  // namespace atb
