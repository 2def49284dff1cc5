// The primitives that register tiles are written over, in plain C++ and for any number of lanes. A processor
// replaces those that it has an instruction for; these twins are what it is checked against.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "common/inlining.h"

// A vector wider than the machine's never crosses a call, as all of these are inlined.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace atb {

template <class T, int kBytes>
using Packed __attribute__((vector_size(kBytes))) = T;

template <int kLanes_, int kRegisters_>
struct Plain {
  static constexpr int kLanes = kLanes_, kRegisters = kRegisters_, kBytes = 4 * kLanes;
  static constexpr bool kUnsignedBytes = false;  // whether `add_quads` takes its weights as u8, and not as s8
  static constexpr bool kBytePairs = false;      // whether it has `byte_pairs`
  using Floats = Packed<float, kBytes>;
  using Ints = Packed<int32_t, kBytes>;
  using Words = Packed<uint32_t, kBytes>;
  using Shorts = Packed<int16_t, kBytes>;
  using Bytes = Packed<uint8_t, kBytes>;

  template <class V = Words>
  static ATB_INLINE V load(const void* p) {
    V v;
    std::memcpy(&v, p, sizeof(V));
    return v;
  }
  template <class V>
  static ATB_INLINE void store(void* p, V v) {
    std::memcpy(p, &v, sizeof(V));
  }
  // A load that is made anew each time, where no register is free to keep it.
  static ATB_INLINE Words reload(const void* p) { return load(p); }
  static ATB_INLINE Words broadcast(const void* p) { return Words{} + load<uint32_t>(p); }

  // Half a vector from each place.
  static ATB_INLINE Words join(const void* low, const void* high) {
    using Half = Packed<uint32_t, kBytes / 2>;
    return [&]<int... i>(std::integer_sequence<int, i...>) ATB_FORMULA {
      return __builtin_shufflevector(load<Half>(low), load<Half>(high), i...);
    }(std::make_integer_sequence<int, kLanes>());
  }
  static ATB_INLINE Words load_bytes(const void* p) {
    return __builtin_convertvector(load<Packed<uint8_t, kLanes>>(p), Words);
  }
  static ATB_INLINE Words load_halves(const void* p) {
    return __builtin_convertvector(load<Packed<uint16_t, kBytes / 2>>(p), Words);
  }
  static ATB_INLINE Floats load_f16(const void* p) {
    const Words half = load_halves(p), magnitude = Words(Floats((half & 0x7fff) << 13) * 0x1p112f);
    return Floats(magnitude | (Words((half & 0x7c00) == 0x7c00) & 0x7f800000) | (half & 0x8000) << 16);
  }
  static ATB_INLINE Floats low_bf16(Words pairs) { return Floats(pairs << 16); }
  static ATB_INLINE Floats high_bf16(Words pairs) { return Floats(pairs & 0xffff0000); }
  // Makes pairs of floats that are already bf16.
  static ATB_INLINE Words high_halves(Floats low, Floats high) { return Words(low) >> 16 | Words(high); }
  static ATB_INLINE Floats byte_as_float(Words quads, int i) {
    return __builtin_convertvector(part<8>(quads, i), Floats);
  }
  // As int16.
  static ATB_INLINE Words even_bytes(Words quads) { return odd_bytes(quads << 8); }
  static ATB_INLINE Words odd_bytes(Words quads) { return Words(Shorts(quads) >> 8); }

  static ATB_INLINE Bytes repeat_16_bytes(const void* p) {
    return [words = load<Packed<uint32_t, 16>>(p)]<int... i>(std::integer_sequence<int, i...>)
               ATB_FORMULA { return Bytes(Words{words[i % 4]...}); }(std::make_integer_sequence<int, kLanes>());
  }

  // These two work within each 16 bytes, so that a layout suits every width.
  static ATB_INLINE Bytes look_up(Bytes table, Bytes nibbles) {
    Bytes found;
    for (int i = 0; i < kBytes; ++i) found[i] = table[i / 16 * 16 + nibbles[i]];
    return found;
  }
  template <int kHalf>
  static ATB_INLINE Words zip(Bytes low, Bytes high) {
    return [&]<int... i>(std::integer_sequence<int, i...>) ATB_FORMULA {
      return Words(__builtin_shufflevector(low, high, (i % 2 * kBytes + i / 16 * 16 + kHalf * 8 + i % 16 / 2)...));
    }(std::make_integer_sequence<int, kBytes>());
  }

  // The products. Each lane of `sum` gains those of the values within the same lane of x and w.
  static ATB_INLINE void add_floats(Floats& sum, Floats x, Floats w) { sum += x * w; }
  static ATB_INLINE void add_bf16_pairs(Floats& sum, Words x, Words w) {
    sum = sum + high_bf16(x) * high_bf16(w) + low_bf16(x) * low_bf16(w);
  }
  static ATB_INLINE void add_pairs(Words& sum, Words x, Words w) {
    sum += Words(part<16>(x, 0) * part<16>(w, 0)) + Words(part<16>(x, 1) * part<16>(w, 1));
  }
  static ATB_INLINE void add_pairs_at_once(Words& sum, Words x, Words w) { add_pairs(sum, x, w); }
  static ATB_INLINE void add_quads(Words& sum, Words x, Words w) {
    ATB_UNROLL for (int i = 0; i < 4; ++i) sum += Words(part<8>(x, i) * part<8>(w, i));
  }

 private:
  template <int kBits>
  static ATB_INLINE Ints part(Words v, int i) {
    return Ints(v << (32 - kBits * (i + 1))) >> (32 - kBits);
  }
};

}  // namespace atb
