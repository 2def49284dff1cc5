// What this processor can do beyond its baseline, under the names that tiling/processors.py uses.
#pragma once

#include <string>
#include <vector>

#if defined(__aarch64__)
#include <sys/auxv.h>
#else
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace atb {

#if defined(__x86_64__)
// Linux lets a process use AMX's registers only once it has asked for them.
inline bool obtain_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  const bool present = __builtin_cpu_supports("amx-bf16") && __builtin_cpu_supports("amx-int8");
  return present && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

inline std::vector<std::string> processor_features() {
  const std::pair<const char*, bool> known[] = {
#if defined(__x86_64__)
      {"avxvnni", __builtin_cpu_supports("avxvnni")},
      {"avx512vnni", __builtin_cpu_supports("avx512vnni")},
      {"avx512bf16", __builtin_cpu_supports("avx512bf16")},
      {"amx", obtain_amx()},
#else
      {"dotprod", getauxval(AT_HWCAP) & HWCAP_ASIMDDP},
      {"i8mm", getauxval(AT_HWCAP2) & HWCAP2_I8MM},
      {"bf16", getauxval(AT_HWCAP2) & HWCAP2_BF16},
#endif
  };
  std::vector<std::string> names;
  for (const auto& [name, present] : known) {
    if (present) names.push_back(name);
  }
  return names;
}

}  // namespace atb
