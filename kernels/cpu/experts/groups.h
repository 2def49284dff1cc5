// Ranks equal groups of experts, each by the sum of its largest scores. Ties go to the first group.
#pragma once

#include "common/largest.h"

namespace atb {

struct GroupRanking {
  int64_t groups, width, counted;
  float* merits;   // one for each group
  Ranked* ranked;  // with room for a group's experts, and for the groups

  // Calls drop(group) for all but the best `kept`. scores_of(group) gives a group's scores.
  template <class ScoresOf, class Drop>
  void for_losers(int64_t kept, ScoresOf scores_of, Drop drop) const {
    if (kept == groups) return;
    for (int64_t g = 0; g < groups; ++g) {
      const float* const scores = scores_of(g);
      find_largest(scores, width, counted, ranked);
      merits[g] = 0;
      for (int64_t i = 0; i < counted; ++i) merits[g] += scores[ranked[i].index()];
    }
    find_largest(merits, groups, groups, ranked);
    for (int64_t i = kept; i < groups; ++i) drop(ranked[i].index());
  }
};

}  // namespace atb
