#include "common/tensor.h"

namespace atb {

void copy_strided(std::byte* out, int64_t out_stride, const std::byte* in, int64_t in_stride, int64_t n, int64_t size) {
  const auto copy_as = [=]<class T>(T) {
    for (int64_t i = 0; i < n; ++i) {
      std::memcpy(out + i * out_stride * sizeof(T), in + i * in_stride * sizeof(T), sizeof(T));
    }
  };
  if (in_stride == 1 && out_stride == 1) return void(std::memcpy(out, in, n * size));
  switch (size) {
    case 1:
      return copy_as(uint8_t{});
    case 2:
      return copy_as(uint16_t{});
    case 4:
      return copy_as(uint32_t{});
    default:
      return copy_as(uint64_t{});
  }
}

}  // namespace atb
