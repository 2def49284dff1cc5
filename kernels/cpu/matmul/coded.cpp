#include "matmul/coded.h"

#include "common/row.h"
#include "matmul/native.h"

namespace atb {
namespace {

constexpr int kLineVectors = kPanel / kLanes;

// One factor of one panel.
struct Plane {
  const Factor& factor;
  const std::byte* first;

  explicit operator bool() const { return factor.span; }

  const std::byte* end(int64_t depth) const {
    return first +
           (*this ? uint32_t(depth + factor.span - 1) / uint32_t(factor.span) : 0) * kPanel * itemsize(factor.dtype);
  }
};

// A factor's numbers, a span at a time. It fetches those of the next panel as it goes.
template <class T>
struct Cursor {
  const T* numbers;
  int64_t end;  // of their span
  const int64_t span, to_next_panel;

  ATB_INLINE Cursor(const Plane& plane, int64_t k, int64_t panel_bytes)
      : span(plane.factor.span), to_next_panel(panel_bytes) {
    const int64_t index = uint32_t(k) / uint32_t(span);
    numbers = reinterpret_cast<const T*>(plane.first) + index * kPanel, end = (index + 1) * span;
  }

  ATB_INLINE Vec vector(int v) const {
    if constexpr (!std::is_same_v<T, uint8_t>) return load(numbers + v * kLanes);
    return to_float(Ints(Ints::register_type(Native::load_bytes(numbers + v * kLanes))));
  }

  ATB_INLINE void pass() {
    __builtin_prefetch(reinterpret_cast<const std::byte*>(numbers) + to_next_panel, 0, 2);
    numbers += kPanel, end += span;
  }
};

// The lines of floats for the values from k to `end`: one for each `span` of them.
struct FactorLines {
  int64_t k, end, span, to_next_panel;

  // Calls body(place in the lines, a factor's numbers for it).
  template <class T>
  ATB_INLINE void for_each(Cursor<T> cursor, auto body) const {
    walk(cursor, [&](int64_t, int64_t place, const Vec* numbers) ATB_FORMULA {
      ATB_UNROLL for (int v = 0; v < kLineVectors; ++v) body(Whole{place + v * kLanes}, numbers[v]);
    });
  }

  // The same for the product of a factor and its fine one.
  template <class T, class Fine>
  ATB_INLINE void for_each(Cursor<T> coarse, Cursor<Fine> fine, auto body) const {
    walk(coarse, [&](int64_t at, int64_t place, const Vec* numbers) ATB_FORMULA {
      ATB_UNROLL for (int v = 0; v < kLineVectors; ++v) body(Whole{place + v * kLanes}, numbers[v] * fine.vector(v));
      if (at + span == fine.end) fine.pass();
    });
  }

  // A plane of floats, times one of bytes if there is one.
  ATB_INLINE void for_each(const Plane& floats, const Plane& bytes, auto body) const {
    visit({nullptr, floats.factor.dtype}, [&]<class T>(T*) ATB_FORMULA {
      const Cursor<T> coarse(floats, k, to_next_panel);
      if (!bytes) return for_each(coarse, body);
      with_bytes(bytes, [&](auto fine) ATB_FORMULA { for_each(coarse, fine, body); });
    });
  }

  ATB_INLINE void with_bytes(const Plane& plane, auto body) const {
    if (plane.factor.dtype == DType::INT8) return body(Cursor<int8_t>(plane, k, to_next_panel));
    body(Cursor<uint8_t>(plane, k, to_next_panel));
  }

  // Calls line(its first value, its place, the cursor's numbers for it).
  ATB_INLINE void walk(auto cursor, auto line) const {
    for (int64_t at = k, place = 0; at < end; cursor.pass()) {
      Vec values[kLineVectors];
      ATB_UNROLL for (int v = 0; v < kLineVectors; ++v) values[v] = cursor.vector(v);
      for (const int64_t stop = std::min(cursor.end, end); at < stop; at += span, place += kPanel) {
        line(at, place, values);
      }
    }
  }
};

const std::byte* factors_of(const CodedWeight& weight, int64_t index) {
  return weight.data + weight.panels * panel_bytes_of(weight.format, weight.depth) +
         index * weight.decoding.factor_bytes;
}

}  // namespace

Fetch CodedWeight::next_factors(int64_t index, int64_t k, int64_t n) const {
  const float each = float(decoding.factor_bytes) / std::max<int64_t>(depth, 1);
  return {factors_of(*this, index + 1) + int64_t(each * k), int64_t(each * n)};
}

Panel CodedWeight::panel(int64_t index, int64_t k, int64_t n, float* buffer, bool fetches) const {
  const Factors& factors = decoding.factors;
  const Plane scales{factors.scales, factors_of(*this, index)};
  const Plane fine_scales{factors.fine_scales, scales.end(depth)}, mins{factors.mins, fine_scales.end(depth)};
  const Plane fine_mins{factors.fine_mins, mins.end(depth)};
  const FactorLines lines{k, k + n, span_of(format), fetches ? 0 : decoding.factor_bytes};
  const int64_t size = steps_in(format, n) * (lines.span < kGroup ? 2 * kPanel : kPanel);
  const bool has_offsets = mins || fine_mins || decoding.shift;
  float* const offsets = buffer + size;
  for (int i = 0; i < 1 + has_offsets; ++i)
    std::fill_n(buffer + (i + 1) * size - kPanel, kPanel, 0.f);  // it may lie past the end

  const Vec shift(decoding.shift);
  const auto put_offset = [=](Whole at, Vec offset) ATB_FORMULA { at.put(offsets, fnma(shift, at(buffer), offset)); };
  lines.for_each(scales, fine_scales, [=](Whole at, Vec scale) ATB_FORMULA { at.put(buffer, scale); });
  if (mins) {
    lines.for_each(mins, fine_mins, put_offset);
  } else if (fine_mins) {
    lines.with_bytes(fine_mins, [&](auto zeros) ATB_FORMULA {
      lines.for_each(zeros, [=](Whole at, Vec zero) ATB_FORMULA { put_offset(at, at(buffer) * zero); });
    });
  } else if (has_offsets) {
    write(offsets, size, [&](auto at) ATB_FORMULA { return fnma(shift, at(buffer), Vec(0.f)); });
  }

  Panel panel = Panel::packed(data, format, depth, index).from(k);
  panel.scales = buffer, panel.to_offsets = has_offsets ? size : 0, panel.table = &decoding.table_low;
  return panel;
}

}  // namespace atb
