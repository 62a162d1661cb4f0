// The loop that every kernel on runs shares. It hands each run's sum to a consumer as a row and a
// factor. For a run of one entry, those are a row of the values and the entry's weight, so nothing
// is copied. A longer run is summed into a buffer, and its factor is 1.
#pragma once

#include "ffi/cpu/kernels/column_loops.h"
#include "ffi/cpu/kernels/kernels.h"
#include "ffi/cpu/kernels/prefetch.h"
#include "ffi/cpu/kernels/short_runs.h"
#include "ffi/cpu/kernels/weights.h"

namespace embag::EMBAG_ISA {

template <typename Sum, bool kAtArgmax>
__attribute__((noinline)) void SumEntries(const SortedGrad& runs,
                                          const Prefetcher<int32_t>& prefetcher, int64_t begin,
                                          int64_t end, Sum* __restrict out) {
  constexpr int kFull = kFullLanes<Sum>;
  const auto* values = static_cast<const Sum*>(runs.values.data);
  const Weights<Sum> weights(runs.entries.weights);
  ForColumns<8 * kFull>(runs.values.width, [&](auto columns, int64_t column) EMBAG_INLINE_LAMBDA {
    constexpr int N = columns < kFull ? columns : kFull, kVectors = columns / N;
    using V = Carried<Sum, N>;
    V sums[kVectors] = {};
    for (int64_t entry = begin; entry < end; ++entry) {
      if (column == 0) prefetcher.Fetch(entry, 0);
      const auto bag = static_cast<uint32_t>(runs.entries.bag_ids[entry]);
      if (bag >= runs.values.rows) continue;
      const int64_t element = bag * runs.values.width + column;
      EMBAG_UNROLL for (int v = 0; v < kVectors; ++v) {
        const V term = weights[entry] * LoadBytes<V>(values + element + v * N);
        if constexpr (kAtArgmax) {
          const auto argmax = LoadLaneInts<Sum, N>(runs.argmax + element + v * N);
          sums[v] += argmax == runs.entries.position_in_bag[entry] ? term : V{};
        } else {
          sums[v] += term;
        }
      }
    }
    EMBAG_UNROLL for (int v = 0; v < kVectors; ++v) StoreBytes(sums[v], out + column + v * N);
  });
}

// Calls consume(run, row, factor, bag) for each run, whose sum is factor * row. For a run of one
// entry, `bag` is that entry's bag, and otherwise it is -1. `reads_singles` says whether the
// consumer reads the row of such a run, which is then prefetched. Returns as a RunKernel does.
template <typename Sum, typename Consume>
EMBAG_INLINE int64_t ForRuns(const SortedGrad& runs, RunRange range, bool reads_singles,
                             Consume consume) {
  const auto* values = static_cast<const Sum*>(runs.values.data);
  auto* run_sum = static_cast<Sum*>(range.run_sum);
  const Weights<Sum> weights(runs.entries.weights);
  int64_t begin = runs.Start(range.first);
  const Prefetcher<int32_t> prefetcher(runs.entries.bag_ids, runs.values, begin,
                                       runs.Start(range.last), runs.values.RowBytes());

  const bool in_blocks = ShortRuns::Suit(runs);
  ShortRuns block;
  int64_t block_first = range.first, block_last = range.first;

  for (int64_t run = range.first; run < range.last; ++run) {
    if (in_blocks && run >= block_last) {
      block_first = run;
      block_last = run + block.Sum(runs, prefetcher, run, range.last);
    }
    const int64_t end = runs.Start(run + 1);
    const Sum* row = run_sum;
    Sum factor = 1;
    int64_t bag = -1;
    if (run < block_last) {
      row = reinterpret_cast<const Sum*>(block.sums) + (run - block_first) * runs.values.width;
    } else if (!runs.offsets) {
      row = values + run * runs.values.width;
    } else if (end - begin == 1 && !runs.argmax &&
               static_cast<uint32_t>(runs.entries.bag_ids[begin]) < runs.values.rows) {
      if (reads_singles) prefetcher.Fetch(begin, 0);
      bag = runs.entries.bag_ids[begin];
      row = values + bag * runs.values.width;
      factor = weights[begin];
    } else if (end - begin <= kPieceIds) {
      (runs.argmax ? SumEntries<Sum, true> : SumEntries<Sum, false>)(runs, prefetcher, begin, end,
                                                                     run_sum);
    } else if (run != range.first || !range.first_is_summed) {
      return run;
    }
    consume(run, row, factor, bag);
    begin = end;
  }
  return range.last;
}

}  // namespace embag::EMBAG_ISA
