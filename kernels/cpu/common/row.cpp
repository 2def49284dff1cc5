#include "common/row.h"

namespace atb {
namespace {

template <class T>
T saturate(float value) {
  using Limits = std::numeric_limits<T>;
  if (value >= float(Limits::max())) return Limits::max();
  return value > float(Limits::min()) ? T(value) : Limits::min();
}

}  // namespace

void widen_into(float* buffer, Row row, int64_t n) {
  if (row.dtype == DType::INT8) return write(buffer, n, [=](auto at) ATB_FORMULA { return at(row.as<int8_t>()); });
  if (row.dtype == DType::BOOL) return widen_into(buffer, {row.data, DType::INT8}, n);
  if (!is_float(row.dtype)) return visit_integers(row, [&](auto* in) { std::copy_n(in, n, buffer); });
  visit(row, [&](auto* in) { write(buffer, n, [=](auto at) ATB_FORMULA { return at(in); }); });
}

void narrow(Row out, const float* values, int64_t n) {
  if (is_float(out.dtype)) {
    write(out, n, [=](auto at) ATB_FORMULA { return at(values); });
  } else if (out.dtype == DType::BOOL) {
    std::copy_n(values, n, out.as<bool>());
  } else {
    visit_integers(out, [&]<class T>(T* typed) { std::transform(values, values + n, typed, saturate<T>); });
  }
}

const int64_t* widen(Row row, int64_t n, int64_t* buffer) {
  visit_integers(row, [&](auto* in) { std::copy_n(in, n, buffer); });
  return buffer;
}

void narrow(Row out, const int64_t* values, int64_t n) {
  if (out.dtype == DType::BOOL) return void(std::copy_n(values, n, out.as<bool>()));
  visit_integers(out, [&](auto* typed) { std::copy_n(values, n, typed); });
}

void convert(Row out, Row in, int64_t n, float* buffer) {
  if (out.dtype == in.dtype) {
    std::copy_n(in.data, in.bytes(n), out.data);
  } else {
    narrow(out, widen(in, n, buffer), n);
  }
}

}  // namespace atb
