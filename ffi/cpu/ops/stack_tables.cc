// Copies tables end to end into a new array, which is on huge pages from its first write.
#include <algorithm>

#include "ffi/cpu/huge_pages.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {

void StackTables(const StackJob& job, Threads& threads) {
  const HugePages pages(job.out, job.out_bytes);
  ParallelFor(threads, job.out_bytes, pages.Count(), [&](int64_t page) {
    int64_t next = pages.FirstByte(page), start = 0;
    const int64_t last = pages.FirstByte(page + 1);
    for (const std::string_view table : job.tables) {
      const int64_t end = std::min<int64_t>(start + table.size(), last);
      if (next < end) {
        std::copy_n(table.data() + (next - start), end - next, job.out + next);
        next = end;
      }
      start += table.size();
    }
    std::fill(job.out + next, job.out + last, 0);
  });
}

}  // namespace embag
