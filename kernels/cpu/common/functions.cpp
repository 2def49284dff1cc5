#include "common/functions.h"

namespace atb {

SinCos sin_cos_of_huge(Vec x, SinCos fast) {
  float angles[kLanes], sines[kLanes], cosines[kLanes];
  store(angles, x), store(sines, fast.sin), store(cosines, fast.cos);
  for (int i = 0; i < kLanes; ++i) {
    if (std::abs(angles[i]) > kLargestFastAngle) sincosf(angles[i], &sines[i], &cosines[i]);
  }
  return {load(sines), load(cosines)};
}

}  // namespace atb
