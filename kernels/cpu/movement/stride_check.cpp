// Holds given strides to a tensor's own, or to those of its contiguous copy.
#include "tiling/stride_check.h"

namespace atb {
namespace {

struct StrideCheck : StrideCheckArguments {
  Fault check(Block) const {
    Fault fault;
    bool contiguous = true;
    for (int64_t axis = x.rank() - 1, dense = 1; axis >= 0; dense *= x.size(axis--)) {
      if (x.size(axis) == 0) return {};
      if (x.size(axis) == 1) continue;
      const int64_t given = strides.integer(axis);
      contiguous &= given == dense;
      if (given != x.stride(axis)) fault = {"strides", axis, given, "the tensor's own stride, {}", x.stride(axis)};
    }
    return contiguous ? Fault{} : fault;
  }

  void run(Block) const {}
};

Registered<StrideCheck> registered;

}  // namespace
}  // namespace atb
