#include "ffi/cpu/memory.h"

#include <atomic>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace embag {
namespace {

std::atomic<bool> huge_pages{true};

}  // namespace

void AdviseHugePages([[maybe_unused]] void* data, int64_t bytes) {
  if (!huge_pages || bytes < 2 * kHugePageBytes) return;
#ifdef MADV_HUGEPAGE
  const auto start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
  const uintptr_t last = (start + bytes) / kHugePageBytes * kHugePageBytes;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

void EnableHugePages(bool enabled) { huge_pages = enabled; }

}  // namespace embag
