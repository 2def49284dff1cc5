// Activations, in the form that each dot product takes.
#include <cmath>

#include "matmul/matmul.h"

namespace atb {
namespace {

constexpr int kVectors = kGroup / kLanes;

// The int16 pairs of a weight are its even bytes, and then its odd ones.
ATB_INLINE void store_group(Group<int16_t>& group, const Vec (&values)[kVectors]) {
  struct EvenFirst {
    static constexpr uint32_t get(size_t lane, size_t) { return lane % 4 == 1 || lane % 4 == 2 ? lane ^ 3 : lane; }
  };
  ATB_UNROLL for (int v = 0; v < kVectors; ++v) {
    const Vec ordered = swizzle(values[v], xsimd::make_batch_constant<uint32_t, EvenFirst, Vec::arch_type>());
    store_shorts(group.values + v * kLanes, nearbyint_as_int(ordered));
  }
}

ATB_INLINE void store_group(Group<int8_t>& group, const Vec (&values)[kVectors]) {
  Bits halves[] = {Bits(0), Bits(0)};  // unsigned, as a NaN rounds to the least integer
  ATB_UNROLL for (int v = 0; v < kVectors; ++v) {
    const Ints rounded = nearbyint_as_int(values[v]);
    store_bytes(group.values + v * kLanes, rounded);
    halves[2 * v / kVectors] += xsimd::bitwise_cast<uint32_t>(rounded);
  }
  const uint32_t first = -reduce_add(halves[0]), second = -reduce_add(halves[1]);
  const uint32_t deficits[] = {first + second, first, second};
  ATB_UNROLL for (int i = 0; i < 3; ++i) group.float_deficits[i] = group.deficits[i] = deficits[i];
}

template <class T>
ATB_INLINE void quantize(Group<T>& group, const float* in, bool already_whole) {
  constexpr float kLargest = std::numeric_limits<T>::max();
  Vec values[kVectors];
  Ints bits(0);  // as integers, magnitudes keep their order, and NaN is the largest
  ATB_UNROLL for (int v = 0; v < kVectors; ++v) {
    values[v] = load(in + v * kLanes);
    bits = max(bits, xsimd::bitwise_cast<int32_t>(abs(values[v])));
  }
  const float peak = already_whole ? kLargest : std::bit_cast<float>(reduce_max(bits));
  const float inverse = peak > 1e-30f ? kLargest / peak : 0.f;
  group.scale = peak / kLargest + peak * 0.f;  // NaN, unless all values are finite
  ATB_UNROLL for (Vec& value : values) value *= inverse;
  store_group(group, values);
}

template <class T>
void prepare_groups(std::byte* out, Row in, int64_t n) {
  constexpr int64_t kPiece = 8 * kGroup;
  auto* group = reinterpret_cast<Group<T>*>(out);
  float buffer[kPiece];
  for (int64_t first = 0; first < n; first += kPiece) {
    const int64_t count = std::min(kPiece, n - first);
    const float* values = widen(in + first, count, buffer);
    if (count % kGroup) {
      std::memmove(buffer, values, count * sizeof(float));
      std::fill(buffer + count, buffer + round_up(count, kGroup), 0.f);
      values = buffer;
    }
    for (int64_t i = 0; i < count; i += kGroup) quantize(*group++, values + i, in.dtype == DType::INT8);
  }
}

void prepare_floats(Row out, Row in, int64_t n) {
  if (in.dtype == out.dtype) {
    std::memcpy(out.data, in.data, in.bytes(n));
  } else {
    visit(in, [&](auto* values) { write(out, n, [=](auto at) ATB_FORMULA { return at(values); }); });
  }
  write_zeros(out + n, round_up(n, kGroup) - n);
}

}  // namespace

void prepare(Dot dot, std::byte* out, Row in, int64_t n) {
  static_assert(sizeof(Group<int16_t>) == kDotGroupBytes[int(Dot::INT16)]);
  static_assert(sizeof(Group<int8_t>) == kDotGroupBytes[int(Dot::INT8)]);
  if (!n) return;
  switch (dot) {
    case Dot::FLOAT32:
      return prepare_floats({out, DType::FLOAT32}, in, n);
    case Dot::BFLOAT16:
    case Dot::BFLOAT16_MATRIX:
      return prepare_floats({out, DType::BFLOAT16}, in, n);
    case Dot::INT16:
    case Dot::INT16_FUSED:
      return prepare_groups<int16_t>(out, in, n);
    case Dot::INT8:
    case Dot::INT8_MATRIX:
    case Dot::INT8_TILES:
    case Dot::INT8_PAIRS:
      return prepare_groups<int8_t>(out, in, n);
  }
}

}  // namespace atb
