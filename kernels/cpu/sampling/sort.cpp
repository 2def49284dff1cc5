// The largest values of each row, in descending order, and their indices.
#include "tiling/sort.h"

#include "common/largest.h"

namespace atb {
namespace {

struct Sort : SortArguments {
  void run(Block block) const {
    const int64_t n = x.size(1), count = values.size(1);
    Ranked* const ranked = reinterpret_cast<Ranked*>(rank_keys);
    for (const int64_t row : block.items(tiling)) {
      const float* const all = widen(x.row(row), n, buffer);
      find_largest(all, n, count, ranked);
      for (int64_t i = 0; i < count; ++i) best[i] = all[ranked[i].index()];
      write_indices(indices.row(row), ranked, count);
      narrow(values.row(row), best, count);
    }
  }
};

Registered<Sort> registered;

}  // namespace
}  // namespace atb
