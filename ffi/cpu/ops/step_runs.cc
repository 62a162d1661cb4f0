// A step on a sorted gradient. No two runs share a row, so threads need no locks.
#include <algorithm>
#include <cstring>

#include "ffi/cpu/huge_pages.h"
#include "ffi/cpu/isa.h"
#include "ffi/cpu/ops/ops.h"
#include "ffi/cpu/ops/step.h"

namespace embag {
namespace {

// Clears a result's unused rows, writing only where they are not zero already. Fresh memory then
// stays mapped to the system's shared page of zeros, which saves real memory and a page fault.
void ClearUnused(char* data, int64_t bytes) {
  static constexpr char kZeros[4096] = {};
  for (int64_t done = 0; done < bytes; done += sizeof kZeros) {
    const size_t size = std::min<int64_t>(bytes - done, sizeof kZeros);
    if (std::memcmp(data + done, kZeros, size) != 0) std::memset(data + done, 0, size);
  }
}

// Sums one run on all the threads.
void SumLongRun(const SortedGrad& runs, int64_t run, void* run_sum, Threads& threads) {
  const int32_t span[] = {static_cast<int32_t>(runs.Start(run)),
                          static_cast<int32_t>(runs.Start(run + 1))};
  PoolJob job = SumsOfRuns(runs);
  job.bags.offsets = span;
  job.bags.num_bags = 1;
  job.out = {run_sum, runs.values.type, 1, runs.values.width};
  PoolSumUnchecked(job, threads);
}

}  // namespace

void StepSomeRuns(const StepJob& job, Threads& threads) {
  const SortedGrad& runs = job.runs;
  const int64_t count = runs.values.width == 0 ? 0 : runs.Count();
  const int64_t entry_bytes = BytesPerEntry(runs.values), run_bytes = BytesPerRun(job);
  const auto bytes_before = [&](int64_t run) {
    return runs.Start(run) * entry_bytes + run * run_bytes;
  };
  const int64_t bytes = bytes_before(count), ranges = TaskCount(threads, bytes);
  const auto range_start = [&](int64_t range) {
    if (range == ranges) return count;
    return FirstOf(count, [&](int64_t run) { return bytes_before(run) >= bytes / ranges * range; });
  };

  if (job.norms) {
    const int64_t size = SizeOf(runs.values.type);
    std::memset(static_cast<char*>(job.norms) + count * size, 0, (runs.capacity - count) * size);
  }
  StepKernel* kernel = ActiveKernels().step;
  const int64_t unused = std::max<int64_t>(job.updates.rows - count, 0) * job.updates.RowBytes();
  const int64_t unused_pages = (unused + kHugePageBytes - 1) / kHugePageBytes;
  ParallelFor(threads, bytes + unused, ranges + unused_pages, [&](int64_t task) {
    if (task >= ranges) {
      const int64_t first = (task - ranges) * kHugePageBytes;
      return ClearUnused(job.updates.Row(count) + first, std::min(unused - first, kHugePageBytes));
    }
    const AlignedBytes buffer(2 * runs.values.RowBytes());
    RunRange range{range_start(task), range_start(task + 1), buffer.data(), false};
    while (range.first < range.last && (range.first = kernel(job, range)) < range.last) {
      SumLongRun(runs, range.first, range.buffer, threads);
      range.first_is_summed = true;
    }
  });
}

void StepRuns(const StepJob& job, Threads& threads) {
  const StepVisits visits(job);
  AdviseHugePages(job.updates.data, job.updates.Bytes());
  StepSomeRuns(job, threads);
}

}  // namespace embag
