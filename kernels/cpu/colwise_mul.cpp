// out[i, j] = vec[i] * mat[i, j], in complex64.
#include "tiling/colwise_mul.h"

#include "extend.h"

namespace atb {
namespace {

struct ColwiseMul : ColwiseMulArguments {
  void run(Block block) const {
    block.for_pieces(tiling, mat.size(1), per_block, [&](int64_t i, int64_t j, int64_t n) {
      const float *const factor = vec.row(i).as<float>(), *const z = mat.row(i, j).as<float>();
      const Vec real(factor[0]), imaginary(factor[1]);
      float* const product = out.row(i, j).as<float>();
      write(product, 2 * n, [=](auto at) ATB_FORMULA {
        at.fetch_ahead(z, product);
        return fma(turn_pairs(at(z)), imaginary, at(z) * real);
      });
    });
  }
};

Registered<ColwiseMul> registered;

}  // namespace
}  // namespace atb
