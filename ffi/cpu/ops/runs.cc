// Operations on runs. Each run has its own row, so threads share nothing.
#include <algorithm>
#include <cstring>
#include <memory>

#include "ffi/cpu/huge_pages.h"
#include "ffi/cpu/isa.h"
#include "ffi/cpu/ops/offsets.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

constexpr int64_t kAlignment = 64;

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

void Consume(const RunJob& job, Threads& threads) {
  const SortedGrad& runs = job.runs;
  const int64_t count = runs.values.width == 0 ? 0 : runs.Count();
  AdviseHugePages(job.out.data, job.out.Bytes());

  // A row of a table or a result comes from memory, and the values mostly from a cache.
  const int64_t entry_bytes = runs.values.RowBytes() / 4 + kOverheadBytes / 4;
  const int64_t run_bytes =
      job.out.RowBytes() + job.tables[0].RowBytes() + job.tables[1].RowBytes() + kOverheadBytes;
  const auto bytes_before = [&](int64_t run) {
    return runs.Start(run) * entry_bytes + run * run_bytes;
  };
  const int64_t bytes = bytes_before(count), ranges = TaskCount(threads, bytes);
  const auto range_start = [&](int64_t range) {
    if (range == ranges) return count;
    return FirstOf(count, [&](int64_t run) { return bytes_before(run) >= bytes / ranges * range; });
  };

  RunKernel* kernel = ActiveKernels().runs;
  const int64_t unused = std::max<int64_t>(job.out.rows - count, 0) * job.out.RowBytes();
  const int64_t unused_pages = (unused + kHugePageBytes - 1) / kHugePageBytes;
  ParallelFor(threads, bytes + unused, ranges + unused_pages, [&](int64_t task) {
    if (task >= ranges) {
      const int64_t first = (task - ranges) * kHugePageBytes;
      return ClearUnused(job.out.Row(count) + first, std::min(unused - first, kHugePageBytes));
    }
    const std::unique_ptr<char[]> storage(new char[runs.values.RowBytes() + kAlignment]);
    char* run_sum = storage.get() + -reinterpret_cast<uintptr_t>(storage.get()) % kAlignment;
    RunRange range{range_start(task), range_start(task + 1), run_sum, false};
    while (range.first < range.last && (range.first = kernel(job, range)) < range.last) {
      SumLongRun(runs, range.first, run_sum, threads);
      range.first_is_summed = true;
    }
  });
}

}  // namespace

void ConsumeRuns(RunJob job, Threads& threads) {
  // If runs far outnumber the values' rows, many runs have one entry, whose norm is its weight
  // times its row's norm. So the rows' norms are computed once, beforehand.
  const DenseView& values = job.runs.values;
  std::unique_ptr<double[]> norms;
  if (job.action == Action::kNorms && !job.runs.argmax && job.runs.Count() > 2 * values.rows) {
    norms.reset(new double[values.rows]);
    auto count = static_cast<int32_t>(values.rows);
    RunJob each;
    each.runs.capacity = count;
    each.runs.count = &count;
    each.runs.values = values;
    each.out = {norms.get(), values.type, count, 1};
    Consume(each, threads);
    job.value_norms = norms.get();
  }
  Consume(job, threads);
}

}  // namespace embag
