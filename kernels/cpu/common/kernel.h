// What every kernel is built from. A kernel derives from its generated arguments, defines `run` and perhaps
// `check` and `finish`, and declares one `Registered` variable.
#pragma once

#include <ranges>

#include "common/tensor.h"
#include "runtime/abi.h"

namespace atb {

class Block {
 public:
  explicit Block(const Invocation& call) : index(call.block), previous(call.previous), workspace(call.workspace) {}

  // This block's items, under a RangeTiling.
  auto items(const auto& tiling) const {
    const int64_t first = index * tiling.per_block;
    return std::views::iota(first, std::min(first + tiling.per_block, tiling.items));
  }

  // The same where items are elements: calls body(row, column, count) for each piece within a row.
  template <class Body>
  ATB_INLINE void for_pieces(const auto& tiling, int64_t width, int64_t longest, Body body) const {
    const auto elements = items(tiling);
    int64_t row = elements.front() / width, column = elements.front() % width;
    for (int64_t left = elements.back() + 1 - elements.front(); left > 0;) {
      const int64_t count = std::min({left, width - column, longest});
      body(row, column, count);
      left -= count, column += count;
      if (column == width) ++row, column = 0;
    }
  }

  const int64_t index;
  const int64_t previous;  // the block of this round whose scratch is still as it left it, or -1
  std::byte* const workspace;
};

void register_kernel(KernelEntry& entry);

template <class Kernel>
class Registered {
 public:
  Registered() {
    entry_.run = [](const Invocation& call) { bind(call).run(Block(call)); };
    if constexpr (requires { &Kernel::check; }) {
      entry_.check = [](const Invocation& call) { return bind(call).check(Block(call)); };
    }
    if constexpr (requires { &Kernel::finish; }) {
      entry_.finish = [](const Invocation& call) { bind(call).finish(Block(call)); };
    }
    register_kernel(entry_);
  }

 private:
  using Tiling = std::remove_reference_t<decltype(Kernel::tiling)>;

  static Kernel bind(const Invocation& call) {
    return Kernel{*static_cast<Tiling*>(call.tiling), call.pointers, call.scratch};
  }

  KernelEntry entry_{Kernel::kName, sizeof(Tiling), Kernel::kFingerprint, nullptr, nullptr, nullptr, nullptr};
};

}  // namespace atb
