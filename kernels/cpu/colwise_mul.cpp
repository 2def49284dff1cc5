// out[i, j] = vec[i] * mat[i, j], in complex64.
#include "tiling/colwise_mul.h"

namespace atb {
namespace {

struct ColwiseMul : ColwiseMulArguments {
  void run(Block block) const {
    float* const staging = streamed ? block.take(2 * streamed) : nullptr;
    block.for_pieces(tiling, mat.size(1), streamed ? streamed : per_block, [&](int64_t i, int64_t j, int64_t n) {
      const float *const factor = vec.row(i).as<float>(), *const z = mat.row(i, j).as<float>();
      const Vec real(factor[0]), imaginary(factor[1]);
      put_row(out.row(i, j), n, staging, [&](Row place) ATB_FORMULA {
        write(place.as<float>(), 2 * n,
              [=](auto at) ATB_FORMULA { return fma(turn_pairs(at(z)), imaginary, at(z) * real); });
      });
    });
    end_streaming();
  }
};

Registered<ColwiseMul> registered;

}  // namespace
}  // namespace atb
