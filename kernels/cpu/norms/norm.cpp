// RmsNorm and LayerNorm, with the residual sum before them.
#include "tiling/norm.h"

#include "common/norms.h"

namespace atb {
namespace {

struct Norm : NormArguments {
  void run(Block block) const {
    const int64_t n = x.size(1);
    const float* const weight = widen_gamma(gamma_buffer);
    const float* const shift = widen(beta.row(), n, beta_buffer);
    const float* const addend = widen(bias.row(), n, bias_buffer);

    for (const int64_t row : block.items(tiling)) {
      const Statistics stats = read(row, row_buffer, addend);
      if (summed) narrow(summed.row(row), row_buffer, n);
      if (rstd) *rstd.row(row).as<float>() = stats.rstd;
      normalize(out.row(row), row_buffer, n, stats, weight, shift);
    }
  }

  // Leaves x + bias + zoom * residual in `buffer`.
  Statistics read(int64_t row, float* buffer, const float* addend) const {
    const int64_t n = x.size(1);
    Statistics stats;
    visit(x.row(row), [&]<class T>(T* values) ATB_FORMULA {
      const auto with = [&](const auto* skip) ATB_FORMULA {
        return statistics(kind, buffer, n, eps, [=, factor = Vec(zoom)](auto at) ATB_FORMULA {
          const Vec total = fma(at(skip), factor, addend ? at(values) + at(addend) : at(values));
          at.put(buffer, total);
          return total;
        });
      };
      if (!residual) {
        stats = widen_with_statistics(kind, buffer, values, n, eps);
      } else if (const Row skip = residual.row(row); skip.dtype == x.dtype()) {
        stats = with(skip.as<T>());
      } else {
        stats = with(widen(skip, n, residual_buffer));
      }
    });
    return stats;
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
