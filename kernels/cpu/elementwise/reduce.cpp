// Sums, extremes and running sums along the middle axis. Floats are summed in double precision, and integers wrap.
#include "tiling/reduce.h"

namespace atb {
namespace {

struct Reduce : ReduceArguments {
  template <class T>
  using Total = std::conditional_t<std::is_same_v<T, float>, double, uint64_t>;

  const int64_t extent = x.size(1), inner = x.size(2), strips = ceil_div(inner, strip);
  const bool sums = kind <= Reduction::CUMSUM, least = kind == Reduction::MIN || kind == Reduction::ARGMIN;

  void run(Block block) const {
    for (const int64_t item : block.items(tiling)) {
      const int64_t outer = item / strips, column = item % strips * strip, n = std::min(strip, inner - column);
      is_float(x.dtype()) ? reduce<float>(outer, column, n) : reduce<int64_t>(outer, column, n);
    }
  }

  template <class T>
  void reduce(int64_t outer, int64_t column, int64_t n) const {
    if (!sums) return find_extremes<T>(outer, column, n);
    inner == 1 ? sum_row<T>(outer) : sum_columns<T>(outer, column, n);
  }

  template <class T>
  const T* read(int64_t outer, int64_t k, int64_t column, int64_t n) const {
    return widen(x.row(outer, k, column), n, reinterpret_cast<T*>(value_buffer));
  }

  template <class T>
  void sum_row(int64_t outer) const {
    T* const results = reinterpret_cast<T*>(result_buffer);
    Total<T> total = 0;
    for (int64_t k = 0; k < extent; k += strip) {
      const int64_t n = std::min(strip, extent - k);
      const T* const values = read<T>(outer, k, 0, n);
      if (kind == Reduction::CUMSUM) {
        for (int64_t i = 0; i < n; ++i) results[i] = T(total += values[i]);
        narrow(out.row(outer, k), results, n);
      } else if constexpr (std::is_same_v<T, float>) {
        total += sum(n, [=](auto at) ATB_FORMULA { return at(values); });
      } else {
        for (int64_t i = 0; i < n; ++i) total += values[i];
      }
    }
    if (kind != Reduction::CUMSUM) store_totals<T>(out.row(outer), &total, 1);
  }

  template <class T>
  void sum_columns(int64_t outer, int64_t column, int64_t n) const {
    Total<T>* const totals = reinterpret_cast<Total<T>*>(state_buffer);
    std::fill_n(totals, n, 0);
    for (int64_t k = 0; k < extent; ++k) {
      const T* const values = read<T>(outer, k, column, n);
#pragma omp simd
      for (int64_t i = 0; i < n; ++i) totals[i] += values[i];
      if (kind == Reduction::CUMSUM) store_totals<T>(out.row(outer, k, column), totals, n);
    }
    if (kind != Reduction::CUMSUM) store_totals<T>(out.row(outer, 0, column), totals, n);
  }

  template <class T>
  void store_totals(Row place, const Total<T>* totals, int64_t n) const {
    T* const results = reinterpret_cast<T*>(result_buffer);
    for (int64_t i = 0; i < n; ++i) results[i] = T(kind == Reduction::MEAN ? totals[i] / extent : totals[i]);
    narrow(place, results, n);
  }

  // A NaN beats every number, as in torch.
  template <class T>
  ATB_INLINE bool beats(T value, T best) const {
    return (least ? value < best : value > best) | ((value != value) & (best == best));
  }

  // A single column is read in strips, as if it were many, and their winners meet at the end.
  template <class T>
  void find_extremes(int64_t outer, int64_t column, int64_t n) const {
    const int64_t step = inner == 1 ? std::min(strip, extent) : 1, width = inner == 1 ? step : n;
    T* const best = reinterpret_cast<T*>(state_buffer);
    int64_t* const where = places;
    std::copy_n(read<T>(outer, 0, column, width), width, best);
    std::fill_n(where, width, 0);
    for (int64_t k = step; k < extent; k += step) {
      const int64_t count = inner == 1 ? std::min(step, extent - k) : n;
      const T* const values = read<T>(outer, k, column, count);
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        const bool wins = beats(values[i], best[i]);
        best[i] = wins ? values[i] : best[i], where[i] = wins ? k : where[i];
      }
    }
    for (int64_t i = 1; i < width && inner == 1; ++i) {
      const bool earlier_equal = where[i] + i < where[0] && !beats(best[0], best[i]);
      if (beats(best[i], best[0]) || earlier_equal) best[0] = best[i], where[0] = where[i] + i;
    }
    kind >= Reduction::ARGMAX ? narrow(out.row(outer, 0, column), where, n)
                              : narrow(out.row(outer, 0, column), best, n);
  }
};

Registered<Reduce> registered;

}  // namespace
}  // namespace atb
