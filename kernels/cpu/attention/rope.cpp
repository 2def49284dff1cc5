// Rotates the heads of q and k. Fused, it norms them first and stores k and v in the cache.
#include "tiling/rope.h"

#include "attention/scaled_heads.h"
#include "common/checks.h"
#include "common/norms.h"
#include "common/rotary.h"

namespace atb {
namespace {

struct Rope : RopeArguments {
  const int64_t width = q.size(2);

  Fault check(Block) const { return check_slots(slots, key_cache, sorted_slots); }

  void run(Block block) const {
    const int64_t rotary = cos.size(1);
    const float* const q_weight = widen(q_gamma.row(), width, q_gamma_buffer);
    const float* const k_weight = widen(k_gamma.row(), width, k_gamma_buffer);

    for (const int64_t t : block.items(tiling)) {
      const int64_t position = t % cos.size(0);
      const Rotation rotation{widen(cos.row(position), rotary, cos_buffer),
                              widen(sin.row(position), rotary, sin_buffer), 0, rotary, rotary_chunk};
      rotate_token(q, t, q_weight, rotation, {q_out.row(t), q_out.stride(1), q_out.stride(0)});
      if (!slots) {
        if (k) rotate_token(k, t, k_weight, rotation, {k_out.row(t), k_out.stride(1), k_out.stride(0)});
      } else if (const int64_t slot = slots.integer(t); slot >= 0) {
        const int64_t page = slot / key_cache.size(1), line = slot % key_cache.size(1);
        cache_keys(t, k_weight, rotation, key_cache.row(page, line));
        for (int64_t h = 0; v && h < k.size(1); ++h) {
          cache_head(value_cache.row(page, line, h), v.row(t, h), v.size(2), buffer);
        }
      }
    }
  }

  void cache_keys(int64_t t, const float* weight, Rotation rotation, Row line) const {
    if (line.dtype != DType::INT8) return rotate_token(k, t, weight, rotation, {line, key_cache.stride(2), 0});
    rotate_token(k, t, weight, rotation, {as_row(rotated_keys), width, 0});
    for (int64_t h = 0; h < k.size(1); ++h)
      write_scaled(line + h * key_cache.stride(2), rotated_keys + h * width, width);
  }

  struct Target {
    Row first;
    int64_t head_stride, token_stride;
  };

  void rotate_token(Tensor in, int64_t t, const float* weight, Rotation rotation, Target target) const {
    const int64_t heads = in.size(1);
    const bool as_it_lies = !weight && in.dtype() == target.first.dtype;
    for (int64_t h = 0; h < heads && !as_it_lies; ++h) {
      float* const head = buffer + h * width;
      widen_into(head, in.row(t, h), width);
      if (!weight) continue;
      const float rstd = statistics(NormKind::RMS, head, width, eps).rstd;
      write(head, width, [=](auto at) ATB_FORMULA { return at(head) * rstd * at(weight); });
    }
    visit(target.first, [&]<class T>(T* first) ATB_FORMULA {
      const Strided<T> out{first, target.head_stride, heads};
      if (!as_it_lies) {
        return rotate(out, width, rotation,
                      [x = Strided<float>{buffer, width, heads}](int64_t h, auto at) ATB_FORMULA { return at(x[h]); });
      }
      const Strided<T> x{in.row(t).as<T>(), in.stride(1), heads}, next = x + in.stride(0);
      rotate(out, width, rotation, [=, next_out = out + target.token_stride](int64_t h, auto at) ATB_FORMULA {
        at.fetch(next[h], next_out[h]);
        return at(x[h]);
      });
    });
  }
};

Registered<Rope> registered;

}  // namespace
}  // namespace atb
