// out = x * cos + (x @ y) * sin. A y that is a signed permutation runs as a shuffle.
#include "tiling/rope_matrix.h"

#include "extend.h"

namespace atb {
namespace {

// x @ y for a signed permutation y. Each vector of the result is picked from windows of x, usually from one or two.
class Shuffle {
 public:
  Shuffle(int64_t width, int32_t* sources, float* signs, std::byte* windows)
      : width_(width), sources_(sources), signs_(signs), windows_(reinterpret_cast<Window*>(windows)) {}

  // False unless every column of y has a single 1 or -1, and zeros elsewhere.
  bool adopt(Tensor y, float* buffer) {
    std::fill_n(sources_, width_, -1);
    bool fits = true;
    for (int64_t i = 0; i < width_ && fits; ++i) {
      const float* const row = widen(y.row(i), width_, buffer);
      for_lanes(width_, [&](auto at) {
        for (uint64_t found = (at(row) != 0.f).mask(); found; found &= found - 1) {
          const int64_t j = at.index + std::countr_zero(found);
          fits &= sources_[j] < 0 && std::abs(row[j]) == 1;
          sources_[j] = i, signs_[j] = row[j];
        }
      });
    }
    if (!fits || std::count(sources_, sources_ + width_, -1)) return false;
    for (int64_t first = 0; first < width_; first += kLanes) add_windows(first);
    return true;
  }

  // Calls body(row, at, the vector of x @ y there), for kRows rows.
  template <int kRows, class T, class Body>
  ATB_INLINE void apply(Strided<T> x, Body body) const {
    const Window* window = windows_;
    for_lanes(width_, [&, width = width_, signs = signs_](auto at) ATB_FORMULA {
      Vec picked[kRows];
      ATB_UNROLL for (Vec& row : picked) row = 0.f;
      do {
        const auto own = xsimd::batch_bool_cast<float>(window->lanes < uint32_t{kLanes});
        ATB_UNROLL for (int r = 0; r < kRows; ++r) {
          const bool whole = std::is_same_v<decltype(at), Whole> || width >= kLanes;
          const Vec values = whole ? load(x[r] + window->source) : load_few(x[r], width);
          picked[r] = select(own, pick_lanes(values, window->lanes & uint32_t{kLanes - 1}), picked[r]);
        }
      } while (!window++->last);
      const Vec sign = at(signs);
      ATB_UNROLL for (int r = 0; r < kRows; ++r) body(r, at, picked[r] * sign);
    });
  }

 private:
  struct Window {
    Bits lanes;  // kLanes in those that another window fills
    int64_t source;
    bool last;  // for its vector of the result
  };
  static_assert(sizeof(Window) <= 128, "the tiling leaves no more room for one");

  void add_windows(int64_t target) {
    const int64_t n = std::min(kLanes, width_ - target), last_start = std::max<int64_t>(width_ - kLanes, 0);
    int32_t* const wanted = sources_ + target;
    constexpr int32_t kServed = std::numeric_limits<int32_t>::max();
    for (bool last = false; !last;) {
      const int64_t source = std::min<int64_t>(*std::min_element(wanted, wanted + n), last_start);
      uint32_t lanes[kLanes];
      for (int64_t i = 0; i < kLanes; ++i) {
        lanes[i] = i < n && wanted[i] < source + kLanes ? std::exchange(wanted[i], kServed) - source : kLanes;
      }
      last = *std::min_element(wanted, wanted + n) == kServed;
      windows_[count_++] = {Bits::load_unaligned(lanes), source, last};
    }
  }

  int64_t width_, count_ = 0;
  int32_t* sources_;
  float* signs_;
  Window* windows_;
};

struct RopeMatrix : RopeMatrixArguments {
  static constexpr int kShuffledRows = 4;
  const int64_t width = x.size(3), padded = round_up(width, kPanel);

  // The rows of one tile of a table, widened again only when the tile changes.
  struct Table {
    float* values;
    const std::byte* source = nullptr;
    int64_t rows = 0;
  };

  void run(Block block) const {
    Table sines{sin_buffer}, cosines{cos_buffer};
    Shuffle shuffle(width, sources, signs, windows);
    const bool is_shuffle = shuffle.adopt(y, turned_buffer);
    const Format format = is_shuffle ? Format::NONE : pack_y();

    const int64_t heads = x.size(1), tiles = ceil_div(x.size(2), tile_rows);
    for (const int64_t item : block.items(tiling)) {
      const int64_t b = item / heads / tiles, h = item % heads, first = item / heads % tiles * tile_rows;
      const int64_t rows = std::min(tile_rows, x.size(2) - first);
      refresh(sines, sin, b, h, first, rows);
      refresh(cosines, cos, b, h, first, rows);
      visit(x.row(b, h, first), [&]<class T>(T* start) ATB_FORMULA {
        const Strided<T> in{start, x.stride(2), rows}, to{out.row(b, h, first).as<T>(), out.stride(2), rows};
        // Memory brings the same tile of the next head meanwhile.
        const auto formula =
            [=, next = in + x.stride(1), next_to = to + out.stride(1), s = Strided<float>{sin_buffer, padded, rows},
             c = Strided<float>{cos_buffer, padded, rows}](int64_t r, auto at, Vec turned) ATB_FORMULA {
              at.fetch(next[r], next_to[r]);
              return fma(turned, at(s[r]), at(in[r]) * at(c[r]));
            };
        is_shuffle ? by_shuffle(shuffle, in, to, formula) : by_product(format, in, to, formula);
      });
    }
  }

  template <class T, class Formula>
  ATB_INLINE void by_shuffle(const Shuffle& shuffle, Strided<T> in, Strided<T> to, Formula formula) const {
    int64_t first = 0;
    const auto finish = [&](int r, auto at, Vec turned)
                            ATB_FORMULA { at.put(to[first + r], formula(first + r, at, turned)); };
    for (; first + kShuffledRows <= in.count; first += kShuffledRows) {
      shuffle.apply<kShuffledRows>(in + first * in.stride, finish);
    }
    for (; first < in.count; ++first) shuffle.apply<1>(in + first * in.stride, finish);
  }

  template <class T, class Formula>
  ATB_INLINE void by_product(Format format, Strided<T> in, Strided<T> to, Formula formula) const {
    for (int64_t first = 0; first < in.count; first += multiplier.tile_rows) {
      const int64_t count = std::min(multiplier.tile_rows, in.count - first);
      for (int64_t r = 0; r < count; ++r) {
        prepare(multiplier.dot, x_buffer + r * row_bytes, {reinterpret_cast<std::byte*>(in[first + r]), x.dtype()},
                width);
      }
      for (int64_t column = 0; column < width; column += kPanel) {
        multiply({multiplier, x_buffer, row_bytes, count, width}, {as_row(panel_at(column)).data, format},
                 {turned_buffer + column, padded});
      }
      const Strided<float> turned{turned_buffer, padded, count};
      write_rows(Strided<T>{to[first], to.stride, count}, width,
                 [=](int64_t r, auto at) ATB_FORMULA { return std::array{formula(first + r, at, at(turned[r]))}; });
    }
  }

  float* panel_at(int64_t column) const { return y_panels + column * width; }

  Format pack_y() const {
    Format format = Format::NONE;
    for (int64_t column = 0; column < width; column += kPanel) {
      const auto row = [&](int64_t i) { return y.row(i, column); };
      format = stack_into_panel(row, width, y.dtype(), std::min(kPanel, width - column), panel_at(column)).format;
    }
    return format;
  }

  void refresh(Table& table, Tensor source, int64_t b, int64_t h, int64_t first, int64_t rows) const {
    const std::byte* const start = source.row(b, h, first).data;
    if (start == table.source && rows <= table.rows) return;
    for (int64_t r = 0; r < rows; ++r) widen_into(table.values + r * padded, source.row(b, h, first + r), width);
    table.source = start, table.rows = rows;
  }
};

Registered<RopeMatrix> registered;

}  // namespace
}  // namespace atb
