// Contiguous values whose type is known only at run time: widened to fp32 on the way in, and narrowed, with
// one rounding, on the way out.
#pragma once

#include "common/lanes.h"
#include "tiling/spec.h"

namespace atb {

constexpr int64_t itemsize(DType dtype) { return kItemsizes[int64_t(dtype)]; }

constexpr bool is_float(DType dtype) {
  return dtype == DType::FLOAT32 || dtype == DType::FLOAT16 || dtype == DType::BFLOAT16;
}

struct Row {
  std::byte* data = nullptr;
  DType dtype = DType::NONE;

  explicit operator bool() const { return dtype != DType::NONE; }

  int64_t bytes(int64_t n) const { return n * itemsize(dtype); }
  Row operator+(int64_t n) const { return {data + bytes(n), dtype}; }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

inline Row as_row(float* values) { return {reinterpret_cast<std::byte*>(values), DType::FLOAT32}; }

// Calls `body` with the typed pointer of a row of floats.
template <class Body>
ATB_INLINE void visit(Row row, Body body) {
  switch (row.dtype) {
    case DType::BFLOAT16:
      return body(row.as<bf16>());
    case DType::FLOAT16:
      return body(row.as<f16>());
    default:
      return body(row.as<float>());
  }
}

// The same for a row of integers. Booleans count as bytes.
template <class Body>
ATB_INLINE void visit_integers(Row row, Body body) {
  switch (row.dtype) {
    case DType::INT64:
      return body(row.as<int64_t>());
    case DType::INT32:
      return body(row.as<int32_t>());
    case DType::UINT32:
      return body(row.as<uint32_t>());
    case DType::INT16:
      return body(row.as<int16_t>());
    case DType::INT8:
      return body(row.as<int8_t>());
    default:
      return body(row.as<uint8_t>());
  }
}

// Writes n values of any real type to `buffer`.
void widen_into(float* buffer, Row row, int64_t n);

// The row's values in fp32: in place if they are that already, else in `buffer`. Null for an absent row.
inline const float* widen(Row row, int64_t n, float* buffer) {
  if (row.dtype == DType::FLOAT32 || !row) return row.as<float>();
  widen_into(buffer, row, n);
  return buffer;
}

// The row's first value, in fp32.
inline float first_value(Row row) {
  float value;
  return *widen(row, 1, &value);
}

// Writes n values as any real type. Integers truncate and saturate.
void narrow(Row out, const float* values, int64_t n);

// The same two for integers, which wrap.
const int64_t* widen(Row row, int64_t n, int64_t* buffer);
void narrow(Row out, const int64_t* values, int64_t n);

// Copies n values; through `buffer` if the types differ.
void convert(Row out, Row in, int64_t n, float* buffer);

// Writes a formula's values to a row of floats.
template <class Formula>
ATB_INLINE void write(Row out, int64_t n, Formula formula) {
  visit(out, [&](auto* typed) ATB_FORMULA { write(typed, n, formula); });
}

inline void write_zeros(Row out, int64_t n) {
  if (n) std::memset(out.data, 0, out.bytes(n));
}

inline void prefetch(Row row, int64_t n) {
  for (int64_t i = 0, end = row.bytes(n); i < end; i += 64) {
    __builtin_prefetch(row.data + i, 0, 2);
    asm volatile("");  // or GCC drops the loop, as one without effect
  }
}

}  // namespace atb
