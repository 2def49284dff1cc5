// RmsNorm and LayerNorm, with the residual sum before them.
#include "tiling/norm.h"

#include "common/norms.h"

namespace atb {
namespace {

struct Norm : NormArguments {
  void run(Block block) const {
    const int64_t n = x.size(1);
    float *const buffer = block.take(n), *const addend_buffer = block.take(n);
    const float* const weight = widen_gamma(block.take(n));
    const float* const shift = widen(beta.row(), n, block.take(n));
    const float* const addend = widen(bias.row(), n, block.take(n));

    for (const int64_t row : block.items(tiling)) {
      const float* values = widen(x.row(row), n, buffer);
      if (residual) {
        const float* const skip = widen(residual.row(row), n, addend_buffer);
        write(buffer, n, [=, factor = Vec(zoom)](auto at) ATB_FORMULA {
          return fma(at(skip), factor, addend ? at(values) + at(addend) : at(values));
        });
        values = buffer;
      }
      if (summed) narrow(summed.row(row), values, n);
      const Statistics stats = statistics(kind, values, n, eps);
      if (rstd) *rstd.row(row).as<float>() = stats.rstd;
      normalize(out.row(row), values, n, stats, weight, shift);
    }
  }

  const float* widen_gamma(float* buffer) const {
    const float* const values = widen(gamma.row(), x.size(1), buffer);
    if (gamma_offset == 0) return values;
    write(buffer, x.size(1), [&](auto at) { return at(values) + gamma_offset; });
    return buffer;
  }
};

Registered<Norm> registered;

}  // namespace
}  // namespace atb
