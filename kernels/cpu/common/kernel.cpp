#include "common/kernel.h"

namespace atb {
namespace {
const KernelEntry* head = nullptr;
}

void register_kernel(KernelEntry& entry) {
  entry.next = head;
  head = &entry;
}

extern "C" __attribute__((visibility("default"))) int atb_interface_version() { return kInterfaceVersion; }

extern "C" __attribute__((visibility("default"))) const KernelEntry* atb_list_kernels() { return head; }

}  // namespace atb
