#include "ffi/cpu/isa.h"

#include <atomic>
#include <stdexcept>

#ifdef EMBAG_HAS_AVX2
#include <cpuid.h>
#endif

namespace embag {
namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
};

std::vector<Isa> Detect() {
  std::vector<Isa> isas{{"generic", &generic::kKernels}};
#ifdef EMBAG_HAS_AVX2
  // __builtin_cpu_supports also asks whether the system saves the registers. Older Clangs do not
  // know F16C by name.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return isas;
  isas.push_back({"avx2", &avx2::kKernels});
#endif
#ifdef EMBAG_HAS_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back({"avx512", &avx512::kKernels});
  }
#endif
#ifdef EMBAG_HAS_NEON
  isas.push_back({"neon", &neon::kKernels});
#endif
  return isas;
}

const std::vector<Isa>& Available() {
  // Never freed, because XLA's threads may still run a kernel while the process exits.
  static const auto* isas = new std::vector<Isa>(Detect());
  return *isas;
}

std::atomic<const Isa*>& Active() {
  static std::atomic<const Isa*> active{&Available().back()};
  return active;
}

}  // namespace

std::vector<std::string> AvailableIsas() {
  std::vector<std::string> names;
  for (const Isa& isa : Available()) names.push_back(isa.name);
  return names;
}

std::string ActiveIsa() { return Active().load()->name; }

const Kernels& ActiveKernels() { return *Active().load()->kernels; }

void SelectIsa(const std::string& name) {
  for (const Isa& isa : Available()) {
    if (name == isa.name) return Active().store(&isa);
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

}  // namespace embag
