// out[i] = start + i * step.
#include "tiling/arange.h"

namespace atb {
namespace {

struct Arange : ArangeArguments {
  void run(Block block) const {
    for (const int64_t i : block.items(tiling)) *out.row(i).as<int64_t>() = start + i * step;
  }
};

Registered<Arange> registered;

}  // namespace
}  // namespace atb
