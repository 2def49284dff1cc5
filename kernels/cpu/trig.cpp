// sin, cos and tan from one reduction of the angle.
#include "tiling/trig.h"

#include "extend.h"

namespace atb {
namespace {

struct Trig : TrigArguments {
  void run(Block block) const {
    block.for_pieces(tiling, items, tile_size, [&](int64_t, int64_t first, int64_t n) {
      visit(x.row(first), [&]<class T>(T* angles) {
        T *const sines = sin.row(first).as<T>(), *const cosines = cos.row(first).as<T>();
        T* const tangents = (tan ? tan.row(first) : as_row(unwanted)).as<T>();
        for_lanes(n, [=](auto at) ATB_FORMULA {
          at.fetch_ahead(angles, sines, cosines, tangents);
          const SinCos result = sin_cos(at(angles));
          at.put(sines, result.sin);
          at.put(cosines, result.cos);
          at.put(tangents, result.tan());
        });
      });
    });
  }
};

Registered<Trig> registered;

}  // namespace
}  // namespace atb
