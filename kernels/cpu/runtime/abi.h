// What the launch loop and a kernel library agree on. Plain data only: the two are compiled apart.
#pragma once

#include <cstddef>
#include <cstdint>

namespace atb {

// Extensions are compiled apart too. This goes up with any change to what a compiled kernel takes for granted: the
// declarations here, how a tiling is serialized, or what `multiply` makes of a Multiplier.
inline constexpr int kInterfaceVersion = 1;

inline constexpr int kMaxOperands = 32;

// Every tiling struct begins with these fields.
struct TilingHeader {
  int64_t blocks, finish_blocks, scratch, workspace;
};

// A bad index value, found by a kernel's check.
struct Fault {
  const char* argument = nullptr;
  int64_t position = 0, value = 0;
  const char* expected = nullptr;  // with {} where the limit goes
  int64_t limit = 0;

  explicit operator bool() const { return argument != nullptr; }
};

struct Invocation {
  const void* tiling;
  void* const* pointers;
  int64_t block;
  int64_t previous;  // the block of the same stage that this thread ran just before, or -1
  std::byte* scratch;
  std::byte* workspace;
};

struct KernelEntry {
  const char* name;
  size_t tiling_size;
  uint32_t tiling_fingerprint;
  Fault (*check)(const Invocation&);  // may be null
  void (*run)(const Invocation&);
  void (*finish)(const Invocation&);  // may be null
  const KernelEntry* next;
};

// Each kernel library exports two functions. The first is the same in every version, and is asked first.
using InterfaceVersion = int (*)();
inline constexpr const char* kGetInterfaceVersion = "atb_interface_version";

// The second returns the head of its list.
using ListKernels = const KernelEntry* (*)();
inline constexpr const char* kListKernels = "atb_list_kernels";

}  // namespace atb
