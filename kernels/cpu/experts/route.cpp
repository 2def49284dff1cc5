// Each token's best experts, and their weights: shares of a softmax, or sigmoids.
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
      int32_t* const chosen = experts.row(t).as<int32_t>();
      find_largest(scores_of(given, shifts), n, replicas ? n : k, ranked);
      for (int64_t i = 0; i < k; ++i) {
        best[i] = given[ranked[i].index()];
        chosen[i] = replicas ? replica_of(ranked[i].index()) : ranked[i].index();
      }
      by_sigmoid ? write_sigmoids(weights.row(t)) : write_shares(weights.row(t), given);
    }
  }

  // What the experts are ranked by. A softmax keeps the order of its logits.
  const float* scores_of(const float* given, const float* shifts) const {
    float* const scores = score_buffer;
    write(scores, n, [=, squashed = by_sigmoid](auto at) ATB_FORMULA {
      const Vec score = squashed ? sigmoid(at(given)) : at(given);
      return shifts ? score + at(shifts) : score;
    });
    GroupRanking{groups.count, width, groups.counted, merits, ranked}.for_losers(
        groups.kept, [&](int64_t g) { return scores + g * width; },
        [&](int64_t g) { std::fill_n(scores + g * width, width, groups.outside); });
    return scores;
  }

  void write_sigmoids(Row out) const {
    const auto weight = [best = best](auto at) ATB_FORMULA { return sigmoid(at(best)); };
    const Vec total(normalize ? sum(k, weight) : 1.f), factor(scale);
    write(out, k, [=](auto at) ATB_FORMULA { return weight(at) / total * factor; });
  }

  void write_shares(Row out, const float* given) const {
    const float peak = best[0], factor = scale, *const rivals = normalize ? best : given;
    const float total = sum(normalize ? k : n, [=](auto at) ATB_FORMULA { return exp_negative(at(rivals) - peak); });
    write(out, k, [=, best = best](auto at) ATB_FORMULA { return exp_negative(at(best) - peak) / total * factor; });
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
