// Activations as Q16, where the kernel that made them could not write them so.
#include "tiling/quantize.h"

namespace atb {
namespace {

struct Quantize : QuantizeArguments {
  void run(Block block) const {
    for (const int64_t row : block.items(tiling)) convert(out.row(row), x.row(row), x.size(1), buffer);
  }
};

Registered<Quantize> registered;

}  // namespace
}  // namespace atb
