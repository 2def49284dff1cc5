// out[b, o, i] = x[b, o, indices[b, i]].
#include "tiling/gather.h"

#include "common/checks.h"

namespace atb {
namespace {

struct Gather : GatherArguments {
  Fault check(Block) const { return check_indices("indices", indices, x.size(2)); }

  void run(Block block) const {
    const int64_t outer = out.size(1), count = out.size(2), inner = out.size(3);
    block.for_pieces(tiling, count, count, [&](int64_t row, int64_t first, int64_t n) {
      const int64_t b = row / outer, o = row % outer;
      for (int64_t i = first; i < first + n; ++i) {
        convert(out.row(b, o, i), x.row(b, o, indices.integer(b, i)), inner, nullptr);
      }
    });
  }
};

Registered<Gather> registered;

}  // namespace
}  // namespace atb
