// Rotates the heads of q and k. Fused, it norms them first and stores k and v in the cache.
#include "tiling/rope.h"

#include "common/checks.h"
#include "common/norms.h"
#include "common/rotary.h"

namespace atb {
namespace {

struct Rope : RopeArguments {
  Fault check(Block) const { return check_slots(slots, key_cache, sorted_slots); }

  void run(Block block) const {
    const int64_t width = q.size(2), rotary = cos.size(1);
    const float* const q_weight = widen(q_gamma.row(), width, q_gamma_buffer);
    const float* const k_weight = widen(k_gamma.row(), width, k_gamma_buffer);

    for (const int64_t t : block.items(tiling)) {
      const int64_t position = t % cos.size(0);
      const Rotation rotation{widen(cos.row(position), rotary, cos_buffer),
                              widen(sin.row(position), rotary, sin_buffer), rotary, rotary_chunk};
      const auto rotate_head = [&](Row out, Row in, const float* weight) {
        const float* head = widen(in, width, buffer);
        if (weight) {
          normalize(buffer, head, width, statistics(NormKind::RMS, head, width, eps), weight, nullptr);
          head = buffer;
        }
        visit(out, [&](auto* typed) ATB_FORMULA { rotate(typed, head, width, rotation); });
      };

      for (int64_t h = 0; h < q.size(1); ++h) rotate_head(q_out.row(t, h), q.row(t, h), q_weight);
      if (!slots) {
        for (int64_t h = 0; h < k.size(1); ++h) rotate_head(k_out.row(t, h), k.row(t, h), k_weight);
      } else if (const int64_t slot = slots.integer(t); slot >= 0) {
        const int64_t page = slot / key_cache.size(1), line = slot % key_cache.size(1);
        for (int64_t h = 0; h < k.size(1); ++h) {
          rotate_head(key_cache.row(page, line, h), k.row(t, h), k_weight);
          if (v) convert(value_cache.row(page, line, h), v.row(t, h), v.size(2), buffer);
        }
      }
    }
  }
};

Registered<Rope> registered;

}  // namespace
}  // namespace atb
