// out[t] = row indices[t] of a packed weight, so that a tied embedding is held once.
#include "tiling/embedding.h"

#include "common/checks.h"
#include "matmul/matmul.h"

namespace atb {
namespace {

struct Embedding : EmbeddingArguments {
  Fault check(Block) const { return check_indices("indices", indices, rows); }

  void run(Block block) const {
    for (const int64_t t : block.items(tiling)) {
      const int64_t index = indices.integer(t);
      const Row panel = panels.row(index / kPanel);
      const int64_t pair = Panel::packed(panel).paired ? 2 : 1;
      visit(panel + index % kPanel * pair, [&]<class T>(T* column) {
        write(out.row(t).as<float>(), out.size(1), [&](auto at) {
          T values[kLanes] = {};
          for (int64_t k = at.index; k < std::min(at.index + kLanes, out.size(1)); ++k) {
            const int64_t within = k & (pair - 1);
            values[k - at.index] = column[(k - within) * kPanel + within];
          }
          return load(values);
        });
      });
    }
  }
};

Registered<Embedding> registered;

}  // namespace
}  // namespace atb
