// RmsNorm and LayerNorm, with the residual sum before or after them.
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
      if (rstd) *rstd.row(row).as<float>() = stats.rstd;
      store_row(row, stats, weight, shift);
    }
  }

  // Leaves x + bias + zoom * residual in `buffer`.
  Statistics read(int64_t row, float* buffer, const float* addend) const {
    const int64_t n = x.size(1);
    Statistics stats;
    visit(x.row(row), [&]<class T>(T* values) ATB_FORMULA {
      const T *const normed = out.row(row).as<T>(), *const kept = summed ? summed.row(row).as<T>() : normed;
      const auto from = [&](auto formula) ATB_FORMULA {
        stats = statistics(kind, buffer, n, eps, [=](auto at) ATB_FORMULA {
          at.fetch(normed, kept);
          const Vec total = formula(at);
          at.put(buffer, total);
          return total;
        });
      };
      const auto with = [&](const auto* skip) ATB_FORMULA {
        from([=, factor = Vec(zoom)](auto at)
                 ATB_FORMULA { return fma(at(skip), factor, addend ? at(values) + at(addend) : at(values)); });
      };
      if (!residual || residual_after) {
        from([=](auto at) ATB_FORMULA { return at(values); });
      } else if (const Row skip = residual.row(row); skip.dtype == x.dtype()) {
        with(skip.as<T>());
      } else {
        with(widen(skip, n, residual_buffer));
      }
    });
    return stats;
  }

  // Memory brings the next row meanwhile.
  void store_row(int64_t row, Statistics stats, const float* weight, const float* shift) const {
    visit(out.row(row), [&]<class T>(T* result) ATB_FORMULA {
      const float* const total = row_buffer;
      const T *const next = x.row(row + 1).as<T>(), *const next_skip = residual ? residual.row(row + 1).as<T>() : next;
      if (summed) {
        write(summed.row(row), x.size(1), [=](auto at) ATB_FORMULA { return at.fetch(next_skip), at(total); });
      }
      with_norm(kind, weight, shift, [&](auto normed) ATB_FORMULA {
        if (residual_after) {
          const float* const skip = widen(residual.row(row), x.size(1), residual_buffer);
          write(result, x.size(1), [=](auto at) ATB_FORMULA { return normed(at(total), stats, at) + at(skip); });
        } else {
          write(result, x.size(1), [=](auto at) ATB_FORMULA { return at.fetch(next), normed(at(total), stats, at); });
        }
      });
    });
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
