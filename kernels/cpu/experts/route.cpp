// Each token's best experts, and their scores as weights.
#include "tiling/route.h"

#include "common/checks.h"
#include "common/functions.h"
#include "experts/groups.h"

namespace atb {
namespace {

// ATB's own, which spread the tokens over an expert's replicas.
constexpr int64_t kReplicaPrime = 100000007, kReplicaOffset = 7;

struct Route : RouteArguments {
  const int64_t n = logits.size(1), k = experts.size(1), width = n / groups.count;
  Ranked* const ranked = reinterpret_cast<Ranked*>(rank_keys);

  Fault check(Block) const { return check_indices("mapping_num", replica_counts, replicas.size(1) + 1); }

  void run(Block block) const {
    const float* const shifts = widen(bias.row(), n, bias_buffer);
    for (const int64_t t : block.items(tiling)) {
      const float* const given = widen(logits.row(t), n, buffer);
      const float* const all = scores_of(given);
      find_largest(choice_of(by_logits ? given : all, shifts), n, replicas ? n : k, ranked);
      for (int64_t i = 0; i < k; ++i) best[i] = all[ranked[i].index()];
      write_weights(weights.row(t));
      visit_integers(experts.row(t), [&]<class T>(T* chosen) {
        for (int64_t i = 0; i < k; ++i) chosen[i] = T(replicas ? replica_of(ranked[i].index()) : ranked[i].index());
      });
    }
  }

  const float* scores_of(const float* given) const {
    if (scores == Scores::GIVEN) return given;
    float* const out = score_buffer;
    if (scores == Scores::SIGMOID) {
      write(out, n, [=](auto at) ATB_FORMULA { return sigmoid(at(given)); });
    } else {
      const float peak = maximum(n, [=](auto at) ATB_FORMULA { return at(given); });
      write(out, n, [=](auto at) ATB_FORMULA { return exp_negative(at(given) - peak); });
      const float total = sum(n, [=](auto at) ATB_FORMULA { return at(out); });
      write(out, n, [=](auto at) ATB_FORMULA { return at(out) / total; });
    }
    return out;
  }

  // What the experts are ranked by.
  const float* choice_of(const float* all, const float* shifts) const {
    write(choice, n, [=](auto at) ATB_FORMULA { return shifts ? at(all) + at(shifts) : at(all); });
    GroupRanking{groups.count, width, groups.counted, merits, ranked}.for_losers(
        groups.kept, [&](int64_t g) { return choice + g * width; },
        [&](int64_t g) { std::fill_n(choice + g * width, width, groups.outside); });
    return choice;
  }

  void write_weights(Row out) const {
    const auto score = [best = best](auto at) ATB_FORMULA { return at(best); };
    const Vec total(normalizing.on ? std::max(sum(k, score) + normalizing.added, normalizing.least) : 1.f);
    write(out, k, [=, factor = scale](auto at) ATB_FORMULA { return score(at) / total * factor; });
  }

  // The draw follows from the expert that ranks last among as many as the kept groups hold.
  int32_t replica_of(int64_t expert) const {
    const int64_t modulus = kReplicaOffset + ranked[groups.kept * width - 1].index();
    return replicas.integer(expert, replica_counts.integer(expert) * (kReplicaPrime % modulus) / modulus);
  }
};

Registered<Route> registered;

}  // namespace
}  // namespace atb
