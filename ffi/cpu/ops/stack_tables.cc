// Copies tables into one array that starts its life on huge pages.
#include <algorithm>

#include "ffi/cpu/huge_pages.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {

void StackTables(const StackJob& job, Threads& threads) {
  const HugePages pages(job.out.data, job.out.size);
  ParallelFor(threads, job.out.size, pages.Count(), [&](int64_t page) {
    int64_t next = pages.FirstByte(page), start = 0;
    const int64_t last = pages.FirstByte(page + 1);
    for (const StackJob::Bytes& part : job.parts) {
      const int64_t end = std::min(start + part.size, last);
      if (next < end) {
        std::copy_n(part.data + (next - start), end - next, job.out.data + next);
        next = end;
      }
      start += part.size;
    }
    std::fill(job.out.data + next, job.out.data + last, 0);
  });
}

}  // namespace embag
