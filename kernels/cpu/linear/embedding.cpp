// out[t] = row indices[t] of a packed weight, so that a tied embedding is held once.
#include "tiling/embedding.h"

#include "common/checks.h"
#include "matmul/coded.h"
#include "matmul/matmul.h"

namespace atb {
namespace {

struct Embedding : EmbeddingArguments {
  Fault check(Block) const { return check_indices("indices", indices, rows); }

  void run(Block block) const {
    for (const int64_t t : block.items(tiling)) {
      const int64_t index = indices.integer(t), width = out.size(1);
      const CodedWeight coded{panels.row().data, format, decoding, ceil_div(rows, kPanel), width};
      const Panel panel = span_of(format) ? coded.panel(index / kPanel, 0, width, factor_buffer)
                                          : Panel::packed(panels.row().data, format, width, index / kPanel);
      read_column(multiplier, panel, index % kPanel, width, out.row(t).as<float>());
    }
  }
};

Registered<Embedding> registered;

}  // namespace
}  // namespace atb
