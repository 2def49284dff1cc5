// target[o, indices[o, i]] = updates[o, i], or gains that. Each row is written once, whatever the repeats.
#include "tiling/scatter_rows.h"

namespace atb {
namespace {

struct ScatterRows : ScatterRowsArguments {
  // n columns of one outer entry.
  struct Piece {
    int64_t outer, column, n;
  };

  int64_t count() const { return valid ? valid.integer(0) : indices.size(1); }

  Fault check(Block) const {
    if (count() < 0 || count() > indices.size(1))
      return {"count", 0, count(), "from 0 to the {} indices", indices.size(1)};
    const int64_t lists = indices.stride(0) ? indices.size(0) : std::min<int64_t>(indices.size(0), 1);
    for (int64_t o = 0; o < lists; ++o) {
      for (int64_t i = 0; i < count(); ++i) {
        const int64_t row = indices.integer(o, i);
        if (row < 0 || row >= target.size(1))
          return {"indices", o * indices.size(1) + i, row, "an index in [0, {})", target.size(1)};
      }
    }
    return {};
  }

  void run(Block block) const {
    int64_t sorted = -1;
    block.for_pieces(tiling, target.size(2), columns, [&](int64_t o, int64_t column, int64_t n) {
      if (sorted < 0 || (o != sorted && indices.stride(0))) sort_by_row(sorted = o);
      scatter({o, column, n});
    });
  }

  void sort_by_row(int64_t o) const {
    for (int64_t i = 0; i < count(); ++i) order[i] = i;
    std::ranges::sort(order, order + count(), {}, [&](int64_t i) { return std::pair{indices.integer(o, i), i}; });
  }

  void scatter(Piece piece) const {
    int64_t next_row = 0;
    const auto clear_up_to = [&](int64_t row) {
      for (; clears && next_row < row; ++next_row)
        write_zeros(target.row(piece.outer, next_row, piece.column), piece.n);
      ++next_row;
    };
    for (const int64_t *first = order, *const end = order + count(); first < end;) {
      const int64_t row = indices.integer(piece.outer, *first);
      const int64_t* const next =
          std::find_if(first, end, [&](int64_t i) { return indices.integer(piece.outer, i) != row; });
      const Row place = target.row(piece.outer, row, piece.column);
      clear_up_to(row);
      if (!adds) {
        convert(place, update(piece, next[-1]), piece.n, buffer);
      } else {
        is_float(place.dtype) ? add_floats(place, piece, {first, next}) : add_integers(place, piece, {first, next});
      }
      first = next;
    }
    clear_up_to(target.size(1));
  }

  Row update(Piece piece, int64_t i) const { return updates.row(piece.outer, i, piece.column); }

  void add_floats(Row place, Piece piece, std::ranges::subrange<const int64_t*> terms) const {
    const float factor = alpha ? first_value(alpha.row()) : 1;
    clears ? write_zeros(as_row(total), piece.n) : widen_into(total, place, piece.n);
    for (const int64_t i : terms) {
      const float* const term = widen(update(piece, i), piece.n, buffer);
      write(total, piece.n, [=, total = total](auto at) ATB_FORMULA { return fma(Vec(factor), at(term), at(total)); });
    }
    narrow(place, total, piece.n);
  }

  // The sums wrap, as torch's do.
  void add_integers(Row place, Piece piece, std::ranges::subrange<const int64_t*> terms) const {
    visit_integers(place, [&]<class T>(T* sums) {
      for (int64_t j = 0; j < piece.n; ++j) {
        uint64_t whole = sums[j];
        for (const int64_t i : terms) whole += update(piece, i).as<T>()[j];
        sums[j] = T(whole);
      }
    });
  }
};

Registered<ScatterRows> registered;

}  // namespace
}  // namespace atb
