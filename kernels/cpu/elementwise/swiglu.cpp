// out = silu(gate) * up.
#include "tiling/swiglu.h"

#include "common/functions.h"

namespace atb {
namespace {

struct Swiglu : SwigluArguments {
  void run(Block block) const {
    const int64_t width = out.size(1);
    block.for_pieces(tiling, width, width, [&](int64_t row, int64_t column, int64_t n) {
      visit(x.row(row, column), [&]<class T>(T* gate) {
        T* const gated = out.row(row, column).as<T>();
        write(gated, n, [=](auto at) ATB_FORMULA {
          at.fetch_ahead(gate, gate + width, gated);
          return silu(at(gate)) * at(gate + width);
        });
      });
    });
  }
};

Registered<Swiglu> registered;

}  // namespace
}  // namespace atb
