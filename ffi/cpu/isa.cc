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
  __builtin_cpu_init();  // This runs as a static initializer, perhaps before the compiler's own.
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

// Never freed, because XLA's threads may still run a kernel while the process exits.
const std::vector<Isa>& available = *new std::vector<Isa>(Detect());
std::atomic<const Isa*> active{&available.back()};

}  // namespace

std::vector<std::string> AvailableIsas() {
  std::vector<std::string> names;
  for (const Isa& isa : available) names.push_back(isa.name);
  return names;
}

std::string ActiveIsa() { return active.load()->name; }

const Kernels& ActiveKernels() { return *active.load()->kernels; }

void SelectIsa(const std::string& name) {
  for (const Isa& isa : available) {
    if (name == isa.name) return active.store(&isa);
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

}  // namespace embag
