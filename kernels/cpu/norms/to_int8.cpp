// Quantization to int8, by given scales or by each row's own, with the norm that may come before it.
#include "tiling/to_int8.h"

#include "common/functions.h"
#include "common/norms.h"

namespace atb {
namespace {

constexpr float kLargest = 127;

struct ToInt8 : ToInt8Arguments {
  const int64_t n = out.size(1);

  void run(Block block) const {
    const float* const weight = widen(gamma.row(), n, gamma_buffer);
    const float* const bias = widen(beta.row(), n, beta_buffer);
    const float* const scales = by_column(scale, 1.f, scale_buffer);
    const float* const offsets = by_column(offset, shift, offset_buffer);

    for (const int64_t row : block.items(tiling)) {
      const float* values = widen(x.row(row), n, buffer);
      if (swiglu) {
        const float* const up = widen(x.row(row, n), n, residual_buffer);
        write(buffer, n, [=](auto at) ATB_FORMULA { return silu(at(values)) * at(up); });
        values = buffer;
      }
      if (residual) {
        const float* const skip = widen(residual.row(row), n, residual_buffer);
        write(buffer, n, [=](auto at) ATB_FORMULA { return at(values) + at(skip); });
        values = buffer;
      }
      if (summed) narrow(summed.row(row), values, n);
      if (kind != NormKind::NONE) {
        const Statistics stats = statistics(kind, values, n, eps);
        with_norm(kind, weight, bias, [&](auto normed) ATB_FORMULA {
          write(buffer, n, [=](auto at) ATB_FORMULA { return normed(at(values), stats, at); });
        });
        values = buffer;
      }
      if (normed) narrow(normed.row(row), values, n);

      int8_t* const bytes = out.row(row).as<int8_t>();
      if (row_scale) {
        *row_scale.row(row).as<float>() = quantize_by_peak(bytes, values);
      } else {
        write(bytes, n,
              [=, times = Vec(factor)](auto at) ATB_FORMULA { return at(values) * times / at(scales) + at(offsets); });
      }
    }
  }

  // Gives the scale. A row of zeros gets the scale zero, and a NaN carries on into it.
  float quantize_by_peak(int8_t* bytes, const float* values) const {
    const float poison = sum(n, [=](auto at) ATB_FORMULA { return select(isnan(at(values)), at(values), Vec(0.f)); });
    const float peak = std::max(maximum(n, [=](auto at) ATB_FORMULA { return abs(at(values)); }), 0.f) + poison;
    write(bytes, n, [=](auto at) ATB_FORMULA { return at(values) / peak * kLargest; });
    return peak / kLargest;
  }

  // A value for each column, from a vector, from a single value, or from none.
  const float* by_column(Tensor given, float absent, float* room) const {
    if (given && given.size(0) == n) return widen(given.row(), n, room);
    write(room, n, [value = Vec(given ? first_value(given.row()) : absent)](auto) ATB_FORMULA { return value; });
    return room;
  }
};

Registered<ToInt8> registered;

}  // namespace
}  // namespace atb
