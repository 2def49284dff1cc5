// Activations, in the form that each dot product takes.
#include <cmath>

#include "matmul/matmul.h"

namespace atb {
namespace {

// As many groups as a vector has lanes, so that what is worked out once for a group is done for all at once.
struct Lot {
  Vec groups[kLanes];

  // Lane i gets the lanes of group i, combined.
  template <class Combine>
  ATB_INLINE Ints across(Combine combine) {
    transpose(groups);
    Ints result = xsimd::bitwise_cast<int32_t>(groups[0]);
    ATB_UNROLL for (int i = 1; i < kLanes; ++i) result = combine(result, xsimd::bitwise_cast<int32_t>(groups[i]));
    return result;
  }
};

// The int16 pairs of a weight are its even bytes, and then its odd ones.
ATB_INLINE void store_groups(Group<int16_t>* groups, int64_t count, const float* values, const float* inverses) {
  struct EvenFirst {
    static constexpr uint32_t get(size_t lane, size_t) { return lane % 4 == 1 || lane % 4 == 2 ? lane ^ 3 : lane; }
  };
  for (int64_t g = 0; g < count; ++g) {
    ATB_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const Vec scaled = load(values + g * kGroup + i) * inverses[g];
      const Vec ordered = swizzle(scaled, xsimd::make_batch_constant<uint32_t, EvenFirst, Vec::arch_type>());
      store_shorts(groups[g].values + i, nearbyint_as_int(ordered));
    }
  }
}

// The sums of both halves share a word. They are unsigned, as a NaN rounds to the least integer.
ATB_INLINE void store_groups(Group<int8_t>* groups, int64_t count, const float* values, const float* inverses) {
  Lot lot{};
  for (int64_t g = 0; g < count; ++g) {
    Bits halves(0);
    ATB_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const Ints rounded = nearbyint_as_int(load(values + g * kGroup + i) * inverses[g]);
      store_bytes(groups[g].values + i, rounded);
      halves -= xsimd::bitwise_cast<uint32_t>(rounded) << (i < kGroup / 2 ? 0 : 16);
    }
    lot.groups[g] = as_floats(halves);
  }
  uint32_t words[kLanes];
  xsimd::bitwise_cast<uint32_t>(lot.across([](Ints a, Ints b) ATB_FORMULA {
    return xsimd::bitwise_cast<int32_t>(xsimd::bitwise_cast<uint32_t>(a) + xsimd::bitwise_cast<uint32_t>(b));
  })).store_unaligned(words);
  for (int64_t g = 0; g < count; ++g) {
    const int32_t first = int16_t(words[g]), second = int16_t((words[g] - first) >> 16);
    const int32_t deficits[] = {first + second, first, second};
    ATB_UNROLL for (int i = 0; i < 3; ++i) groups[g].float_deficits[i] = groups[g].deficits[i] = deficits[i];
  }
}

template <class T>
ATB_INLINE void quantize(Group<T>* groups, int64_t count, const float* values, bool already_whole) {
  const Vec largest(std::numeric_limits<T>::max());
  Lot lot{};
  for (int64_t g = 0; g < count; ++g) {
    Magnitudes magnitudes;
    ATB_UNROLL for (int i = 0; i < kGroup; i += kLanes) magnitudes.add(load(values + g * kGroup + i));
    lot.groups[g] = magnitudes.lanes();
  }
  const Vec peaks = already_whole
                        ? largest
                        : xsimd::bitwise_cast<float>(lot.across([](Ints a, Ints b) ATB_FORMULA { return max(a, b); }));
  float scales[kLanes], inverses[kLanes];
  store(scales, peaks / largest + peaks * 0.f);  // NaN, unless all values are finite
  store(inverses, select(peaks > 1e-30f, largest / peaks, Vec(0.f)));
  for (int64_t g = 0; g < count; ++g) groups[g].scale = scales[g];
  store_groups(groups, count, values, inverses);
}

template <class T>
void prepare_groups(std::byte* out, Row in, int64_t n) {
  constexpr int64_t kPiece = kLanes * kGroup;
  float buffer[kPiece];
  for (int64_t first = 0; first < n; first += kPiece) {
    const int64_t count = std::min(kPiece, n - first);
    const float* values = widen(in + first, count, buffer);
    if (count % kGroup) {
      std::memmove(buffer, values, count * sizeof(float));
      std::fill(buffer + count, buffer + round_up(count, kGroup), 0.f);
      values = buffer;
    }
    quantize(reinterpret_cast<Group<T>*>(out) + first / kGroup, ceil_div(count, kGroup), values,
             in.dtype == DType::INT8);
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
