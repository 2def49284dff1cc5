// In both caches, block src[i] is copied to the blocks dst[cum_sum[i - 1] : cum_sum[i]].
#include "tiling/block_copy.h"

#include "common/checks.h"

namespace atb {
namespace {

struct BlockCopy : BlockCopyArguments {
  Fault check(Block) const {
    if (const Fault fault = check_indices("src", src, key_cache.size(0))) return fault;
    if (const Fault fault = check_indices("dst", dst, key_cache.size(0))) return fault;
    if (const Fault fault = check_ends("cum_sum", cum_sum, dst.size(0))) return fault;
    return check_races(cum_sum.size(0) ? cum_sum.integer(cum_sum.size(0) - 1) : 0);
  }

  // The copies run at once, so a block that one writes is touched by no other.
  Fault check_races(int64_t count) const {
    for (int64_t j = 0; j < count; ++j) sorted[j] = dst.integer(j);
    std::sort(sorted, sorted + count);
    const auto times_written = [&](int64_t page) {
      return std::ranges::equal_range(sorted, sorted + count, page).size();
    };
    for (int64_t j = 0; j < count; ++j) {
      if (times_written(dst.integer(j)) > 1) return {"dst", j, dst.integer(j), "a block that is named once"};
    }
    for (int64_t i = 0; i < src.size(0); ++i) {
      if (times_written(src.integer(i))) return {"src", i, src.integer(i), "a block that is not in dst"};
    }
    return {};
  }

  void run(Block block) const {
    int64_t i = 0;
    for (const int64_t j : block.items(tiling)) {
      while (i < src.size(0) && cum_sum.integer(i) <= j) ++i;
      if (i == src.size(0)) return;
      for (const Tensor& cache : {key_cache, value_cache}) copy(cache, src.integer(i), dst.integer(j));
    }
  }

  static void copy(const Tensor& cache, int64_t from, int64_t to) {
    for (int64_t line = 0; line < cache.size(1); ++line) {
      for (int64_t h = 0; h < cache.size(2); ++h) {
        convert(cache.row(to, line, h), cache.row(from, line, h), cache.size(3), nullptr);
      }
    }
  }
};

Registered<BlockCopy> registered;

}  // namespace
}  // namespace atb
