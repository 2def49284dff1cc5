// The indices of the values that are not zero, as columns in row-major order, and then zeros.
#include "tiling/nonzero_indices.h"

namespace atb {
namespace {

struct NonzeroIndices : NonzeroIndicesArguments {
  void run(Block) const {
    const int64_t total = indices.size(1), width = x.size(x.rank() - 1);
    int64_t found = 0;
    for (int64_t first = 0; first < total; first += width) {
      visit_integers(x.flat_row(first / width), [&](const auto* values) {
        for (int64_t i = 0; i < width; ++i) {
          if (values[i]) note(first + i, found++);
        }
      });
    }
    for (int64_t axis = 0; axis < x.rank(); ++axis) write_zeros(indices.row(axis, found), total - found);
    *count.row().as<int64_t>() = found;
  }

  void note(int64_t flat, int64_t column) const {
    for (int64_t axis = x.rank() - 1; axis >= 0; flat /= x.size(axis--)) {
      *indices.row(axis, column).as<int64_t>() = flat % x.size(axis);
    }
  }
};

Registered<NonzeroIndices> registered;

}  // namespace
}  // namespace atb
