#include "matmul/coded.h"

#include "common/row.h"

namespace atb {
namespace {

constexpr int kVectors = kPanel / kLanes;

int64_t bytes_of(const Factor& factor, int64_t depth) {
  return factor.span ? uint32_t(depth + factor.span - 1) / uint32_t(factor.span) * kPanel * itemsize(factor.dtype) : 0;
}

// Walks along one factor of a panel. An absent one stays at the value that it starts with.
class FactorReader {
 public:
  Vec values[kVectors];

  ATB_INLINE FactorReader(const Factor& factor, const std::byte* first, int64_t k, int64_t to_next_panel, float absent)
      : line_(first), dtype_(factor.dtype), span_(factor.span), to_next_panel_(to_next_panel) {
    std::fill_n(values, kVectors, Vec(absent));
    if (!span_) return;
    const int64_t index = uint32_t(k) / uint32_t(span_);
    line_ += index * kPanel * itemsize(dtype_), end_ = index * span_;
  }

  ATB_INLINE void reach(int64_t k) {
    if (k < end_) return;
    end_ += span_;
    switch (dtype_) {
      case DType::FLOAT16:
        return read<f16>();
      case DType::BFLOAT16:
        return read<bf16>();
      case DType::FLOAT32:
        return read<float>();
      default:
        read<int8_t>();
        for (int v = 0; v < kVectors && dtype_ == DType::UINT8; ++v) {
          values[v] = select(values[v] < 0.f, values[v] + 256.f, values[v]);
        }
    }
  }

 private:
  template <class T>
  ATB_INLINE void read() {
    ATB_UNROLL for (int v = 0; v < kVectors; ++v) values[v] = load(reinterpret_cast<const T*>(line_) + v * kLanes);
    __builtin_prefetch(line_ + to_next_panel_, 0, 2);
    line_ += kPanel * sizeof(T);
  }

  const std::byte* line_;
  const DType dtype_;
  const int64_t span_, to_next_panel_;
  int64_t end_ = std::numeric_limits<int64_t>::max();
};

}  // namespace

Panel CodedWeight::panel(int64_t index, int64_t k, int64_t n, float* buffer) const {
  const Factors& factors = decoding.factors;
  const int64_t fine_at = bytes_of(factors.scales, depth), mins_at = fine_at + bytes_of(factors.fine_scales, depth);
  const int64_t fine_mins_at = mins_at + bytes_of(factors.mins, depth);
  const int64_t size = fine_mins_at + bytes_of(factors.fine_mins, depth);
  const std::byte* const start = data + panels * panel_bytes_of(format, depth) + index * size;
  const bool has_mins = factors.mins.span, has_offsets = has_mins || factors.fine_mins.span || decoding.shift;
  FactorReader scales(factors.scales, start, k, size, 1), fine_scales(factors.fine_scales, start + fine_at, k, size, 1);
  FactorReader mins(factors.mins, start + mins_at, k, size, 0);
  FactorReader fine_mins(factors.fine_mins, start + fine_mins_at, k, size, has_mins);

  const int64_t span = span_of(format), end = k + round_up(n, kGroup);
  const int64_t to_offsets = has_offsets ? (end - k) * (kPanel / span) : 0;
  const Vec shift(decoding.shift), kept = as_floats(dot == Dot::INT8_TILES ? ~3u : ~0u);  // see coded_matrix_tile.h
  float* line = buffer;
  for (int64_t first = k; first < end; first += span, line += kPanel) {
    const int64_t place = std::min(first, depth - 1);  // the last step may reach past the last factors
    scales.reach(place), fine_scales.reach(place);
    ATB_UNROLL for (int v = 0; v < kVectors; ++v)
        store(line + v * kLanes, scales.values[v] * fine_scales.values[v] & kept);
    if (!has_offsets) continue;
    mins.reach(place), fine_mins.reach(place);
    ATB_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec scale = scales.values[v] * fine_scales.values[v];
      store(line + to_offsets + v * kLanes,
            fnma(shift, scale, (has_mins ? mins.values[v] : scale) * fine_mins.values[v]));
    }
  }
  Panel panel = Panel::packed(data, format, depth, index).from(k);
  panel.scales = buffer, panel.to_offsets = to_offsets, panel.table = &decoding.table_low;
  return panel;
}

}  // namespace atb
