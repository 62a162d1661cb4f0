// Turns each run's sum into a norm, a stored row, an update in place, or an optimizer's step. No
// two runs share a row, so threads need no locks.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <optional>

#include "ffi/cpu/huge_pages.h"
#include "ffi/cpu/isa.h"
#include "ffi/cpu/ops/offsets.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

constexpr int64_t kAlignment = 64;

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

void Consume(const RunJob& job, Threads& threads) {
  const SortedGrad& runs = job.runs;
  const int64_t count = runs.values.width == 0 ? 0 : runs.Count();
  AdviseHugePages(job.out.data, job.out.Bytes());

  // Entries count for a quarter, because the values are mostly cached and the tables are not.
  const int64_t entry_bytes = runs.values.RowBytes() / 4 + kOverheadBytes / 4;
  int64_t run_bytes = job.out.RowBytes() + kOverheadBytes;
  for (const DenseView& table : job.tables) run_bytes += table.RowBytes();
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

// Applies a per-row rule to runs [first, last). The states of a block of runs are gathered side by
// side, so that the compiler can vectorise the rule. The next block's are prefetched meanwhile.
template <typename Sum, typename Rule>
void StepRange(const RunJob job, int64_t first, int64_t last) {
  constexpr int64_t kBlockRuns = 64;
  constexpr int kStates = Rule::kStates;
  const auto* norms = static_cast<const Sum*>(job.runs.values.data);
  auto* factors = static_cast<Sum*>(job.out.data);
  const uint32_t* rows = job.runs.rows;
  const int64_t height = job.tables[0].rows;
  const Sum scale = *static_cast<const Sum*>(job.runs.scale);
  const Rule rule = *static_cast<const Rule*>(job.constants);

  for (; first < last; first += kBlockRuns) {
    const int64_t size = std::min(kBlockRuns, last - first);
    Sum block[kBlockRuns][kStates];
    for (int s = 0; s < kStates; ++s) {
      const auto* states = static_cast<const Sum*>(job.tables[s].data);
      for (int64_t i = 0, run = first; i < size; ++i, ++run) {
        const uintptr_t later = rows[std::min(run + kBlockRuns, last - 1)] * sizeof(Sum);
        __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(states) + later));
        block[i][s] = rows[run] < height ? states[rows[run]] : 0;
      }
    }
    for (int64_t i = 0; i < size; ++i) {
      factors[first + i] =
          rule.Step(scale * norms[first + i], block[i], [](Sum x) { return std::sqrt(x); });
    }
    for (int s = 0; s < kStates; ++s) {
      for (int64_t i = 0, run = first; i < size; ++i, ++run) {
        if (rows[run] < height) static_cast<Sum*>(job.tables[s].data)[rows[run]] = block[i][s];
      }
    }
  }
}

template <typename Sum>
void RowSteps(const RunJob& job, Threads& threads) {
  const int64_t count = job.runs.Count();
  std::fill_n(static_cast<Sum*>(job.out.data) + count, job.runs.capacity - count, 0);
  WithRule<Sum, Per::kRow>(job.rule, [&](auto rule) {
    using Rule = decltype(rule);
    ParallelRanges(threads, count * Rule::kStates * BytesPerRead(job.tables[0]), count,
                   [&](int64_t first, int64_t last) { StepRange<Sum, Rule>(job, first, last); });
  });
}

}  // namespace

void ConsumeRuns(RunJob job, Threads& threads) {
  std::optional<TableVisit> visits[kMaxStates];
  for (int i = 0; i < kMaxStates; ++i) visits[i].emplace(job.tables[i]);
  if (job.action == Action::kRowStep) {
    return (job.out.type == Float::kF64 ? RowSteps<double> : RowSteps<float>)(job, threads);
  }
  // If runs far outnumber the values' rows, many runs have one entry. Such a run's norm is its
  // weight times the norm of its row of the values, so those norms are computed once, beforehand.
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
