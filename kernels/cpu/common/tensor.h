// A kernel's view of a tensor: its pointer, joined with its layout from the tiling.
#pragma once

#include <array>

#include "common/row.h"

namespace atb {

struct Layout {
  DType dtype;
  int64_t rank;
  int64_t shape[kMaxRank];
  int64_t strides[kMaxRank];
};

template <class T, int64_t kCapacity>
struct Array {
  int64_t size;
  T items[kCapacity];

  const T& operator[](int64_t i) const { return items[i]; }
};

class Tensor {
 public:
  Tensor(void* data, const Layout& layout) : data_(static_cast<std::byte*>(data)), layout_(&layout) {}

  explicit operator bool() const { return dtype() != DType::NONE; }
  DType dtype() const { return layout_->dtype; }
  int64_t rank() const { return layout_->rank; }
  int64_t size(int64_t axis) const { return layout_->shape[axis]; }
  int64_t stride(int64_t axis) const { return layout_->strides[axis]; }

  // The values from the given leading indices on. An absent tensor gives an absent row.
  template <class... Index>
  ATB_INLINE Row row(Index... index) const {
    [[maybe_unused]] int axis = 0;
    int64_t offset = 0;
    ((offset += index * stride(axis++)), ...);
    return at_offset(offset);
  }

  // Row number `flat` of those along the last axis.
  Row flat_row(int64_t flat) const {
    int64_t offset = 0;
    for (int64_t axis = rank() - 2; axis > 0; flat /= size(axis--)) offset += flat % size(axis) * stride(axis);
    return at_offset(offset + flat * stride(0));
  }

  template <class... Index>
  ATB_INLINE int64_t integer(Index... index) const {
    const Row place = row(index...);
    if (dtype() == DType::INT32) return *place.as<int32_t>();
    return dtype() == DType::INT64 ? *place.as<int64_t>() : *place.as<uint32_t>();
  }

 private:
  Row at_offset(int64_t offset) const { return {data_ + offset * itemsize(dtype()), dtype()}; }

  std::byte* data_;
  const Layout* layout_;
};

class Tensors {
 public:
  template <int64_t kCapacity>
  Tensors(void* const* pointers, const Array<Layout, kCapacity>& layouts)
      : size(layouts.size), pointers_(pointers), layouts_(layouts.items) {}

  Tensor operator[](int64_t i) const { return {pointers_[i], layouts_[i]}; }

  const int64_t size;

 private:
  void* const* pointers_;
  const Layout* layouts_;
};

// Copies n values of `size` bytes each, with strides in values.
void copy_strided(std::byte* out, int64_t out_stride, const std::byte* in, int64_t in_stride, int64_t n, int64_t size);

}  // namespace atb
