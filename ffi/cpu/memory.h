// Advice to the operating system about large results.
#pragma once

#include <cstdint>

namespace embag {

inline constexpr int64_t kHugePageBytes = 2 << 20;

// Call before the first write to a fresh result. Page faults are most of what a dense gradient
// costs, and a huge page takes one where small pages take 512. Does nothing for small results,
// off Linux, or where the system refuses.
void AdviseHugePages(void* data, int64_t bytes);

void EnableHugePages(bool enabled);

}  // namespace embag
