// ATB's sampler: top-k, then top-p without the token that crosses p, then one draw. Ranks only what it must.
#include "tiling/topk_topp_sampling.h"

#include "common/largest.h"

namespace atb {
namespace {

// The most probable tokens of a row, in descending order.
struct Kept {
  const float* probs;
  const Ranked* ranked;
  int64_t count = 0;
  double mass = 0;

  float operator[](int64_t place) const { return probs[ranked[place].index()]; }
};

struct TopkToppSampling : TopkToppSamplingArguments {
  const int64_t n = probs.size(1);

  Fault check(Block) const {
    for (int64_t row = 0; k && row < k.size(0); ++row) {
      if (k.integer(row) < 0) return {"k", row, k.integer(row), "a count of at least 0"};
    }
    return {};
  }

  void run(Block block) const {
    Ranked* const ranked = reinterpret_cast<Ranked*>(rank_keys);
    for (const int64_t row : block.items(tiling)) {
      const Kept kept = keep(row, widen(probs.row(row), n, buffer), ranked);
      const int64_t place = noise ? fastest(kept, widen(noise.row(row), kept.count, noise_buffer))
                                  : first_to_reach(kept, first_value(uniform.row(row)) * kept.mass);
      const float chosen = kept[place];
      *token.row(row).as<int32_t>() = ranked[place].index();
      narrow(prob.row(row), &chosen, 1);
      for (int64_t i = 0; log_probs && i < log_probs.size(1); ++i) {
        *log_probs.row(row, i).as<float>() = i < kept.count ? float(std::log(kept[i] / kept.mass)) : outside;
      }
    }
  }

  // A few tokens usually exhaust p, so more are ranked only when they do not.
  Kept keep(int64_t row, const float* values, Ranked* ranked) const {
    const int64_t most = k ? std::min(k.integer(row), n - 1) + 1 : topk;
    const double limit = first_value(p.row(row));
    for (int64_t wanted = std::min<int64_t>(most, 128);; wanted = std::min(most, 16 * wanted)) {
      find_largest(values, n, wanted, ranked);
      Kept kept{values, ranked};
      while (kept.count < wanted && admit(kept, limit)) continue;
      if (kept.count < wanted) return kept;
      if (wanted < most) continue;
      // A k that is given by row also keeps all that tie with the last.
      const float last = kept[most - 1];
      for (int64_t i = ranked[most - 1].index() + 1; k && i < n; ++i) {
        if (values[i] != last) continue;
        ranked[kept.count] = Ranked::of(last, i);
        if (!admit(kept, limit)) break;
      }
      return kept;
    }
  }

  // Keeps the next token if it is the first, or if the mass stays within the limit.
  bool admit(Kept& kept, double limit) const {
    const double mass = kept.mass + kept[kept.count];
    if (kept.count && !(noise ? mass <= limit : mass < limit)) return false;
    kept.mass = mass, ++kept.count;
    return true;
  }

  static int64_t first_to_reach(const Kept& kept, double target) {
    int64_t place = 0;
    for (double mass = kept[0]; mass < target && place + 1 < kept.count;) mass += kept[++place];
    return place;
  }

  // The winner of a race in which each token's time is its noise over its probability.
  static int64_t fastest(const Kept& kept, const float* times) {
    int64_t best = 0;
    for (int64_t i = 1; i < kept.count; ++i) {
      if (double{kept[i]} / times[i] > double{kept[best]} / times[best]) best = i;
    }
    return best;
  }
};

Registered<TopkToppSampling> registered;

}  // namespace
}  // namespace atb
