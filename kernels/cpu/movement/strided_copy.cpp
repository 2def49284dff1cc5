// out = x, between any two layouts.
#include "tiling/strided_copy.h"

namespace atb {
namespace {

struct StridedCopy : StridedCopyArguments {
  void run(Block block) const {
    const int64_t last = out.rank() - 1, from = x.stride(last), to = out.stride(last);
    block.for_pieces(tiling, out.size(last), per_block, [&](int64_t row, int64_t column, int64_t n) {
      copy_strided((out.flat_row(row) + column * to).data, to, (x.flat_row(row) + column * from).data, from, n,
                   itemsize(x.dtype()));
    });
  }
};

Registered<StridedCopy> registered;

}  // namespace
}  // namespace atb
