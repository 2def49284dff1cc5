// out = x * cos + (x @ y) * sin. A y that is a signed permutation runs as a shuffle.
#include "tiling/rope_matrix.h"

#include "extend.h"

namespace atb {
namespace {

constexpr int64_t kRows = 6;

// x @ y for a signed permutation y. Each vector of the result is picked from windows of x, usually from one.
class Shuffle {
 public:
  Shuffle(int64_t width, int32_t* sources, float* signs, std::byte* windows)
      : width_(width), sources_(sources), signs_(signs), windows_(reinterpret_cast<Window*>(windows)) {}

  // False unless every column of y has a single 1 or -1, and zeros elsewhere.
  bool adopt(const float* panels) {
    const auto y = [&](int64_t i, int64_t j) {
      return panels + j / kPanel * kPanel * width_ + i * kPanel + j % kPanel;
    };
    std::fill_n(sources_, width_, -1);
    for (int64_t i = 0; i < width_; ++i) {
      for (int64_t first = 0; first < width_; first += kLanes) {
        for (uint64_t found = (load(y(i, first)) != 0.f).mask(); found; found &= found - 1) {
          const int64_t j = first + std::countr_zero(found);
          signs_[j] = *y(i, j);
          if (sources_[j] >= 0 || std::abs(signs_[j]) != 1) return false;
          sources_[j] = i;
        }
      }
    }
    if (std::count(sources_, sources_ + width_, -1)) return false;
    for (int64_t first = 0; first < width_; first += kLanes) add_windows(first);
    return true;
  }

  // On kRows rows, padded to whole vectors.
  void apply(float* out, const float* x, int64_t stride) const {
    for (const Window* w = windows_; w < windows_ + count_; ++w) {
      const Window window = *w;
      const auto own = window.signs != 0.f;
      ATB_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec picked = pick_lanes(load(x + r * stride + window.source), window.lanes) * window.signs;
        float* const place = out + r * stride + window.target;
        store(place, window.first ? picked : select(own, picked, load(place)));
      }
    }
  }

 private:
  struct Window {
    Bits lanes;
    Vec signs;  // zero in the lanes that another window fills
    int64_t source, target;
    bool first;
  };
  static_assert(sizeof(Window) <= 192, "the tiling leaves no more room for one");

  void add_windows(int64_t target) {
    const int64_t n = std::min(kLanes, width_ - target), last_start = round_up(width_, kLanes) - kLanes;
    int32_t* const wanted = sources_ + target;
    constexpr int32_t kServed = std::numeric_limits<int32_t>::max();
    for (bool first = true; *std::min_element(wanted, wanted + n) != kServed; first = false) {
      const int64_t source = std::min<int64_t>(*std::min_element(wanted, wanted + n), last_start);
      uint32_t lanes[kLanes] = {};
      float signs[kLanes] = {};
      for (int64_t i = 0; i < n; ++i) {
        if (wanted[i] >= source + kLanes) continue;
        lanes[i] = std::exchange(wanted[i], kServed) - source;
        signs[i] = signs_[target + i];
      }
      windows_[count_++] = {Bits::load_unaligned(lanes), load(signs), source, target, first};
    }
  }

  int64_t width_, count_ = 0;
  int32_t* sources_;
  float* signs_;
  Window* windows_;
};

struct RopeMatrix : RopeMatrixArguments {
  const int64_t width = x.size(3), padded = round_up(width, kPanel);

  // The rows of one tile of a table, widened again only when the tile changes.
  struct Table {
    float* values;
    const std::byte* source = nullptr;
    int64_t rows = 0;
  };

  void run(Block block) const {
    Table sines{sin_buffer}, cosines{cos_buffer};
    float* const panels = pack_y(y_panels);
    Shuffle shuffle(width, sources, signs, windows);
    const bool is_shuffle = shuffle.adopt(panels);

    const int64_t heads = x.size(1), tiles = ceil_div(x.size(2), tile_rows);
    for (const int64_t item : block.items(tiling)) {
      const int64_t b = item / heads / tiles, h = item % heads, first = item / heads % tiles * tile_rows;
      const int64_t rows = std::min(tile_rows, x.size(2) - first);
      refresh(sines, sin, b, h, first, rows);
      refresh(cosines, cos, b, h, first, rows);
      // A few rows at a time stay in L1 through all three steps, while the next are fetched.
      for (int64_t r = 0; r < rows; r += kRows) {
        const int64_t count = std::min(kRows, rows - r);
        for (int64_t i = 0; i < count; ++i) {
          const int64_t later = r + i + 2 * kRows;
          prefetch(later < rows ? x.row(b, h, first + later) : x.row(b, h + 1, first + later - rows), width);
          widen_into(x_buffer + i * padded, x.row(b, h, first + r + i), width);
        }
        if (is_shuffle) shuffle.apply(turned_buffer, x_buffer, padded);
        for (int64_t column = 0; column < width && !is_shuffle; column += kPanel) {
          multiply({multiplier, x_buffer, 4 * padded, count, width},
                   rows_as_panel(as_row(panels + column * width), kPanel), {turned_buffer + column, padded, false});
        }
        for (int64_t i = 0; i < count; ++i) {
          const float *const straight = x_buffer + i * padded, *const across = turned_buffer + i * padded;
          const float *const s = sines.values + (r + i) * padded, *const c = cosines.values + (r + i) * padded;
          prefetch(out.row(b, h, first + r + i + kRows), width);
          write(out.row(b, h, first + r + i), width,
                [=](auto at) ATB_FORMULA { return fma(at(across), at(s), at(straight) * at(c)); });
        }
      }
    }
  }

  float* pack_y(float* panels) const {
    for (int64_t column = 0; column < width; column += kPanel) {
      const int64_t n = std::min(kPanel, width - column);
      for (int64_t i = 0; i < width; ++i) {
        float* const step = panels + column * width + i * kPanel;
        widen_into(step, y.row(i, column), n);
        std::fill(step + n, step + kPanel, 0.f);
      }
    }
    return panels;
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
