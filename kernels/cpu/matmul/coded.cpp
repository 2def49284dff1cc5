#include "matmul/coded.h"

#include "common/row.h"

namespace atb {
namespace {

constexpr int kVectors = kPanel / kLanes;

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

// The lines of floats for the values from k to `end`: one for each `span` of them.
struct FactorLines {
  int64_t k, end, span, to_next_panel;

  // Calls body(place in the lines, the factor's numbers for it).
  template <class Body>
  ATB_INLINE void for_each(const Plane& plane, Body body) const {
    if (plane.factor.dtype == DType::INT8) return for_each<int8_t>(plane, body);
    if (plane.factor.dtype == DType::UINT8) return for_each<uint8_t>(plane, body);
    visit({nullptr, plane.factor.dtype}, [&]<class T>(T*) ATB_FORMULA { for_each<T>(plane, body); });
  }

  template <class T, class Body>
  ATB_INLINE void for_each(const Plane& plane, Body body) const {
    const int64_t wide = plane.factor.span, index = uint32_t(k) / uint32_t(wide);
    const T* numbers = reinterpret_cast<const T*>(plane.first) + index * kPanel;
    for (int64_t at = k, place = 0, next = (index + 1) * wide; at < end; next += wide, numbers += kPanel) {
      __builtin_prefetch(reinterpret_cast<const std::byte*>(numbers) + to_next_panel, 0, 2);
      Vec values[kVectors];
      ATB_UNROLL for (int v = 0; v < kVectors; ++v) values[v] = load(numbers + v * kLanes);
      for (; at < std::min(next, end); at += span, place += kPanel) {
        ATB_UNROLL for (int v = 0; v < kVectors; ++v) body(Whole{place + v * kLanes}, values[v]);
      }
    }
  }
};

}  // namespace

Panel CodedWeight::panel(int64_t index, int64_t k, int64_t n, float* buffer) const {
  const Factors& factors = decoding.factors;
  const Plane scales{factors.scales, data + panels * panel_bytes_of(format, depth) + index * decoding.factor_bytes};
  const Plane fine_scales{factors.fine_scales, scales.end(depth)}, mins{factors.mins, fine_scales.end(depth)};
  const Plane fine_mins{factors.fine_mins, mins.end(depth)};
  const FactorLines lines{k, k + n, span_of(format), decoding.factor_bytes};
  const int64_t size = steps_in(format, n) * (lines.span < kGroup ? 2 * kPanel : kPanel);
  const bool has_offsets = mins || fine_mins || decoding.shift;
  float* const offsets = buffer + size;
  for (int i = 0; i < 1 + has_offsets; ++i)
    std::fill_n(buffer + (i + 1) * size - kPanel, kPanel, 0.f);  // it may lie past the end

  const Vec shift(decoding.shift);
  lines.for_each(scales, [=](Whole at, Vec scale) ATB_FORMULA { at.put(buffer, scale); });
  if (fine_scales)
    lines.for_each(fine_scales, [=](Whole at, Vec fine) ATB_FORMULA { at.put(buffer, at(buffer) * fine); });
  if (mins) lines.for_each(mins, [=](Whole at, Vec min) ATB_FORMULA { at.put(offsets, min); });
  if (fine_mins) {
    lines.for_each(fine_mins, [=, coarse = mins ? offsets : buffer](Whole at, Vec fine)
                                  ATB_FORMULA { at.put(offsets, fnma(shift, at(buffer), at(coarse) * fine)); });
  } else if (has_offsets) {
    write(offsets, size, [&](auto at) ATB_FORMULA { return fnma(shift, at(buffer), mins ? at(offsets) : Vec(0.f)); });
  }

  Panel panel = Panel::packed(data, format, depth, index).from(k);
  panel.scales = buffer, panel.to_offsets = has_offsets ? size : 0, panel.table = &decoding.table_low;
  return panel;
}

}  // namespace atb
