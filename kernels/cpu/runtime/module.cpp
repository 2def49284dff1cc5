// The Python binding of the launch loop. Compiled for the baseline, so that it loads on any CPU.
#include <dlfcn.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <omp.h>
#include <pthread.h>
#include <sys/mman.h>

#include <stdexcept>

#include "runtime/executable.h"
#include "runtime/features.h"
#include "runtime/fingerprints.h"

namespace nb = nanobind;

namespace atb {
namespace {

std::vector<std::string> supported_isas() {
#if defined(__x86_64__)
  std::vector<std::string> names{"baseline"};
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512cd");
  if (avx2) names.push_back("avx2");
  if (avx2 && avx512) names.push_back("avx512");
  return names;
#else
  return {"neon"};
#endif
}

void check_interface(void* library, const std::string& path) {
  const auto version = reinterpret_cast<InterfaceVersion>(dlsym(library, kGetInterfaceVersion));
  if (version && version() == kInterfaceVersion) return;
  throw std::runtime_error(
      path + " was built for " + (version ? "version " + std::to_string(version()) : "no version") +
      " of the kernel interface, and this atb-py has version " + std::to_string(kInterfaceVersion));
}

// A library stays loaded for the life of the process, as plans point into it.
nb::dict load_kernels(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  check_interface(library, path);
  nb::dict kernels;
  const auto list = reinterpret_cast<ListKernels>(dlsym(library, kListKernels));
  for (const KernelEntry* entry = list(); entry; entry = entry->next) {
    kernels[entry->name] = nb::make_tuple(nb::capsule(entry), entry->tiling_fingerprint);
  }
  return kernels;
}

void construct(Executable* self, const std::vector<std::pair<nb::capsule, nb::bytes>>& tasks,
               const std::vector<std::tuple<int, std::vector<int>, bool>>& launches,
               const std::vector<std::pair<int, int64_t>>& addresses, int threads) {
  std::vector<Task> own_tasks;
  for (const auto& [capsule, tiling] : tasks) {
    own_tasks.push_back({static_cast<const KernelEntry*>(capsule.data()), {tiling.c_str(), tiling.size()}});
  }
  std::vector<Launch> own_launches;
  for (const auto& [task, operands, check_only] : launches) own_launches.push_back({task, operands, check_only});
  std::vector<Address> own_addresses;
  for (const auto& [buffer, offset] : addresses) own_addresses.push_back({buffer, offset});
  new (self) Executable(std::move(own_tasks), std::move(own_launches), std::move(own_addresses), threads);
}

bool signal_raised() {
  nb::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

nb::object run(const Executable& self, const std::vector<uintptr_t>& buffers, uintptr_t memory) {
  std::optional<Failure> failure;
  {
    nb::gil_scoped_release no_gil;
    failure = self.run(buffers, reinterpret_cast<std::byte*>(memory), signal_raised);
  }
  if (PyErr_Occurred()) throw nb::python_error();
  if (!failure) return nb::none();
  const Fault& fault = failure->fault;
  return nb::make_tuple(failure->launch, fault.argument, fault.position, fault.value, fault.expected, fault.limit);
}

void advise_huge_pages(uintptr_t pointer, size_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (pointer + kHugePage - 1) & -kHugePage, end = (pointer + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

// Changes when any of the dicts comes to hold another object.
uint64_t identities(const nb::list& dicts) {
  Fingerprint fingerprint;
  for (const nb::handle dict : dicts) {
    PyObject* value;
    for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, nullptr, &value);) fingerprint.add(uintptr_t(value));
    fingerprint.add(0);
  }
  return fingerprint.value;
}

// A forked child inherits libgomp's record of its threads but not the threads, and would wait for them
// forever. Dismissing them first lets parent and child each start their own.
void dismiss_threads() { omp_pause_resource_all(omp_pause_soft); }

}  // namespace
}  // namespace atb

NB_MODULE(_native, module) {
  using namespace atb;
  pthread_atfork(dismiss_threads, nullptr, nullptr);
  nb::set_leak_warnings(false);  // cached plans live until the process ends
  module.def("supported_isas", supported_isas);
  module.def("processor_features", processor_features);
  module.def("load_kernels", load_kernels);
  module.def("advise_huge_pages", advise_huge_pages);
  module.def("identities", identities);
  nb::class_<Samples>(module, "Samples")
      .def(nb::init<const std::vector<std::pair<uintptr_t, size_t>>&>())
      .def("__call__", &Samples::fingerprint);
  nb::class_<Executable>(module, "Executable")
      .def("__init__", construct)
      .def_prop_ro("memory_size", &Executable::memory_size)
      .def("run", run);
}
