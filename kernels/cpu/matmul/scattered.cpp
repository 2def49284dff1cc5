#include "matmul/scattered.h"

#include "common/row.h"
#include "matmul/table.h"

namespace atb {
namespace {

using Floats = Native::Floats;

constexpr int kMostRows = tile_rows<Native>(Dot::FLOAT32);
constexpr int64_t kPiece = 128;  // of a reduction, so that a transposed panel stays in L1

template <class T>
constexpr bool kPaired = std::is_same_v<T, bf16>;

// Asks for the next kPanel rows, evenly over the work on this many. The place in them is a fixed-point number of rows.
class Fetcher {
 public:
  // The work is counted in the bytes that it reads.
  Fetcher(const Scattered& b, int64_t first, int64_t work)
      : rows_(b.rows + first + kRowsAhead),
        bytes_(b.fetched_bytes),
        pace_(kRow / std::max<uint64_t>(work / kPanel, bytes_)) {}

  template <int64_t kWork>
  ATB_INLINE void fetch() {
    ATB_UNROLL for (int64_t done = 0; done < kWork; done += kBytes) {
      fetch_here();
      place_ += pace_ * std::min(kWork, kBytes);
    }
  }

  ATB_INLINE void finish() {
    for (const uint64_t each = kBytes * kRow / bytes_; place_ + each / 2 < kPanel * kRow; place_ += each) fetch_here();
  }

  ATB_INLINE void resume(const Fetcher& copy) { place_ = copy.place_; }

 private:
  static constexpr int64_t kBytes = 128;  // at a time, as finding a place takes more instructions than asking for it
  static constexpr uint64_t kRow = 1ull << 32;

  ATB_INLINE void fetch_here() const {
    const std::byte* const line = rows_[place_ / kRow] + place_ % kRow * bytes_ / kRow;
    __builtin_prefetch(line, 0, 2), __builtin_prefetch(line + 64, 0, 2);
    asm volatile("");  // or GCC drops a loop of these, as one without effect
  }

  const std::byte* const* rows_;
  uint64_t bytes_, pace_, place_ = kRow >> 10;  // a little way in, as the pace falls short
};

// A panel of b where it lies. Of bf16, a vector's even columns are widened and then its odd ones, which costs least.
template <class T>
struct InPlace {
  using Value = T;
  const std::byte* const* rows;
  int64_t column;

  template <bool>
  ATB_INLINE Floats read(int k, int v) const {
    const T* const row = reinterpret_cast<const T*>(rows[k]) + column;
    if constexpr (kPaired<T>) return half_of<Native>(Native::load(row + v / 2 * 2 * kLanes), v);
    return Floats(load(row + v * kLanes).data);
  }
  ATB_INLINE InPlace from(int64_t k, int64_t columns) const { return {rows + k, column + columns}; }
};

// A panel of fp32, or of pairs of bf16. A line of pairs is read twice, unless there are registers to keep it.
template <class T>
struct Turned {
  using Value = T;
  static constexpr int kStep = kPaired<T> ? 2 : 1;
  const float* lines;

  template <bool kKeeps>
  ATB_INLINE Floats read(int k, int v) const {
    const float* const place = lines + k / kStep * kPanel + v * kLanes;
    if constexpr (kPaired<T>) return half_of<Native>(kKeeps ? Native::load(place) : Native::reload(place), k);
    return Native::load<Floats>(place);
  }
  ATB_INLINE Turned from(int64_t k, int64_t columns) const { return {lines + k / kStep * kPanel + columns}; }
};

// kRows rows of a, by kVectors vectors of b.
template <int kRows, int kVectors, class Source>
class FewRowsTile {
 public:
  ATB_INLINE FewRowsTile(const float* a, int64_t a_stride, Source b) : row_bytes_(a_stride * sizeof(float)), b_(b) {
    ATB_UNROLL for (int i = 0; i < kPointers; ++i) rows_[i] = reinterpret_cast<const std::byte*>(a + 3 * i * a_stride);
  }

  ATB_INLINE void run(int64_t depth, Sums sums, Fetcher& fetcher) {
    each(sums, [&](Floats& sum, float* p) ATB_FORMULA { sum = sums.resume ? Native::load<Floats>(p) : Floats{}; });
    for (; depth >= kUnrolled; depth -= kUnrolled) {
      fetcher.fetch<kUnrolled * kVectors * kLanes * sizeof(typename Source::Value)>();
      steps<kUnrolled>();
    }
    for (; depth; --depth) steps<1>();  // never within a pair, as those come in whole panels
    each(sums, [&](Floats& sum, float* p) ATB_FORMULA { Native::store(p, sum); });
  }

 private:
  static constexpr int kUnrolled = 4, kPointers = (kRows + 2) / 3;
  static constexpr bool kKeeps = (kRows + 1) * kVectors + std::min(kRows, kVectors) + 2 <= Native::kRegisters;

  template <int kSteps>
  ATB_INLINE void steps() {
    ATB_UNROLL for (int k = 0; k < kSteps; ++k) add_products(k);
    b_ = b_.from(kSteps, 0);
    ATB_UNROLL for (int i = 0; i < kPointers; ++i) {
      const std::byte* next = rows_[i] + kSteps * sizeof(float);
      asm volatile("" : "+r"(next));  // as in RegisterTile, one pointer reaches three rows
      rows_[i] = next;
    }
  }

  // The side with fewer vectors waits in registers.
  ATB_INLINE void add_products(int k) {
    constexpr bool kByRows = kRows >= kVectors;
    constexpr int kHeld = std::min(kRows, kVectors), kOthers = std::max(kRows, kVectors);
    Floats held[kHeld];
    ATB_UNROLL for (int i = 0; i < kHeld; ++i) held[i] = kByRows ? right(k, i) : left(k, i);
    ATB_UNROLL for (int j = 0; j < kOthers; ++j) {
      const Floats other = kByRows ? left(k, j) : right(k, j);
      ATB_UNROLL for (int i = 0; i < kHeld; ++i) {
        Native::add_floats(kByRows ? sums_[j][i] : sums_[i][j], other, held[i]);
      }
    }
  }

  ATB_INLINE Floats left(int k, int r) {
    if (r % 3) asm volatile("" : "+r"(row_bytes_));
    return Floats(Native::broadcast(rows_[r / 3] + r % 3 * row_bytes_ + k * sizeof(float)));
  }
  ATB_INLINE Floats right(int k, int v) const { return b_.template read<kKeeps>(k, v); }

  template <class Body>
  ATB_INLINE void each(Sums sums, Body body) {
    ATB_UNROLL for (int r = 0; r < kRows; ++r) {
      ATB_UNROLL for (int v = 0; v < kVectors; ++v) body(sums_[r][v], sums.data + r * sums.stride + v * kLanes);
    }
  }

  int64_t row_bytes_;
  const std::byte* rows_[kPointers];
  Source b_;
  Floats sums_[kRows][kVectors];
};

template <int kRows, class Source>
void tiles_across(const float* a, int64_t a_stride, int64_t depth, Source b, const Sums& sums, Fetcher& shared) {
  constexpr int kVectors = std::min<int>(kPanel / kLanes, 2 * kRows <= kMostRows ? 4 : tile_vectors<Native>(kRows));
  Fetcher fetcher = shared;  // in registers
  for (int64_t column = 0; column < kPanel; column += kVectors * kLanes) {
    FewRowsTile<kRows, kVectors, Source>(a, a_stride, b.from(0, column))
        .run(depth, {sums.data + column, sums.stride, sums.resume}, fetcher);
  }
  shared.resume(fetcher);
}

int64_t tiles_down(const Operand& a) { return small_ceil_div(a.rows, kMostRows); }

// `depth` columns of a from `first` on, by one panel.
template <class Source>
ATB_INLINE void by_panel(const Operand& a, int64_t first, int64_t depth, Source b, Sums sums, Fetcher& fetcher) {
  static constexpr auto kByRows = []<int... r>(std::integer_sequence<int, r...>) {
    return std::array{tiles_across<r + 1, Source>...};
  }(std::make_integer_sequence<int, kMostRows>());
  const int64_t stride = a.row_bytes / sizeof(float);
  const float* rows = static_cast<const float*>(a.data) + first;
  for (int64_t left = a.rows, tiles = tiles_down(a); left; --tiles) {
    const int64_t count = tiles == 1 ? left : small_ceil_div(left, tiles);
    kByRows[count - 1](rows, stride, depth, b, sums, fetcher);
    left -= count, rows += count * stride, sums.data += count * sums.stride;
  }
}

// Transposing counts as half a pass over its rows.
template <class T>
ATB_INLINE void turn(const std::byte* const* rows, int64_t first, int64_t depth, float* lines, Fetcher& shared) {
  using Lane = std::conditional_t<kPaired<T>, float, T>;
  Fetcher fetcher = shared;
  for (int64_t column = 0; column < kPanel; column += kLanes) {
    const Lane* lanes[kLanes];
    ATB_UNROLL for (int i = 0; i < kLanes; ++i) lanes[i] =
        reinterpret_cast<const Lane*>(rows[column + i] + first * sizeof(T));
    for (int64_t k = 0; k < (kPaired<T> ? depth / 2 : depth); k += kLanes) {
      Vec square[kLanes];
      fetcher.fetch<kLanes * kLanes * sizeof(float) / 2>();
      ATB_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(lanes[i] + k);
      transpose(square);
      ATB_UNROLL for (int i = 0; i < kLanes; ++i) store(lines + (k + i) * kPanel + column, square[i]);
    }
  }
  shared.resume(fetcher);
}

}  // namespace

void multiply_transposed(const Operand& a, const Scattered& b, int64_t count, float* sums, int64_t stride) {
  alignas(64) float lines[kPiece * kPanel];
  visit(Row{nullptr, b.dtype}, [&]<class T>(T*) {
    using Value = std::conditional_t<kPaired<T>, bf16, float>;
    const int64_t work = kPanel * a.depth * sizeof(Value) * (2 * tiles_down(a) + 1) / 2;
    for (int64_t first = 0; first < count; first += kPanel) {
      Fetcher fetcher(b, first, work);
      for (int64_t k = 0; k < a.depth; k += kPiece) {
        const int64_t depth = std::min(kPiece, a.depth - k);
        turn<T>(b.rows + first, k, depth, lines, fetcher);
        by_panel(a, k, depth, Turned<Value>{lines}, {sums + first, stride, k > 0}, fetcher);
      }
      fetcher.finish();
    }
  });
}

void multiply_scattered(const Operand& a, const Scattered& b, int64_t width, float* sums, int64_t stride) {
  visit(Row{nullptr, b.dtype}, [&]<class T>(T*) {
    for (int64_t first = 0; first < a.depth; first += kPanel) {
      const int64_t depth = std::min(kPanel, a.depth - first);
      Fetcher fetcher(b, first, kPanel * width * sizeof(T) * tiles_down(a));
      for (int64_t column = 0; column < width; column += kPanel) {
        by_panel(a, first, depth, InPlace<T>{b.rows + first, column}, {sums + column, stride, first > 0}, fetcher);
      }
      fetcher.finish();
    }
    for (int64_t r = 0; kPaired<T> && r < a.rows; ++r) {
      for (float *p = sums + r * stride, *const end = p + width; p < end; p += 2 * kLanes) {
        const Vec even = load(p), odd = load(p + kLanes);
        store_two(p, zip_lo(even, odd), zip_hi(even, odd));
      }
    }
  });
}

}  // namespace atb
