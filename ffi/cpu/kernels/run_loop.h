// The loop that every kernel on runs shares. It hands each run's sum to a consumer as a row and a
// factor. A run of one entry is its row of the values, and a longer one is summed into a buffer.
#pragma once

#include "ffi/cpu/kernels/columns.h"
#include "ffi/cpu/kernels/kernels.h"
#include "ffi/cpu/kernels/prefetch.h"
#include "ffi/cpu/kernels/weights.h"

namespace embag::EMBAG_ISA {

template <typename Sum, bool kGated>
__attribute__((noinline)) void SumEntries(const Runs& runs, const Prefetcher<int32_t>& prefetcher,
                                          int64_t begin, int64_t end, Sum* __restrict out) {
  constexpr int kFull = kFullLanes<Sum>;
  const auto* values = static_cast<const Sum*>(runs.values.data);
  const Weights<Sum> weights(runs.entries.weights);
  ForColumns<8 * kFull>(runs.values.width, [&](auto columns, int64_t column) EMBAG_INLINE_LAMBDA {
    constexpr int N = columns < kFull ? columns : kFull, kVectors = columns / N;
    using V = Carried<Sum, N>;
    V sums[kVectors] = {};
    for (int64_t entry = begin; entry < end; ++entry) {
      if (column == 0) prefetcher.Fetch(entry, 0);
      const auto source = static_cast<uint32_t>(runs.entries.sources[entry]);
      if (source >= runs.values.rows) continue;
      const int64_t element = source * runs.values.width + column;
      EMBAG_UNROLL for (int v = 0; v < kVectors; ++v) {
        const V term = weights[entry] * LoadBytes<V>(values + element + v * N);
        if constexpr (kGated) {
          const auto gate = LoadLaneInts<Sum, N>(runs.gate + element + v * N);
          sums[v] += gate == runs.entries.tags[entry] ? term : V{};
        } else {
          sums[v] += term;
        }
      }
    }
    EMBAG_UNROLL for (int v = 0; v < kVectors; ++v) StoreBytes(sums[v], out + column + v * N);
  });
}

// Calls consume(run, row, factor, source), and returns what a RunKernel does. The source is that
// of a single entry, or else -1. `reads_singles` says whether the consumer reads such an entry's
// row.
template <typename Sum, typename Consume>
EMBAG_INLINE int64_t ForRuns(const Runs& runs, RunRange range, bool reads_singles,
                             Consume consume) {
  const auto* values = static_cast<const Sum*>(runs.values.data);
  auto* staged = static_cast<Sum*>(range.staged);
  const Weights<Sum> weights(runs.entries.weights);
  int64_t begin = runs.Start(range.first);
  const Prefetcher<int32_t> prefetcher(runs.entries.sources, runs.values, begin,
                                       runs.Start(range.last), runs.values.RowBytes());

  for (int64_t run = range.first; run < range.last; ++run) {
    const int64_t end = runs.Start(run + 1);
    const Sum* row = staged;
    Sum factor = 1;
    int64_t source = -1;
    if (!runs.offsets) {
      row = values + run * runs.values.width;
    } else if (end - begin == 1 && !runs.gate &&
               static_cast<uint32_t>(runs.entries.sources[begin]) < runs.values.rows) {
      if (reads_singles) prefetcher.Fetch(begin, 0);
      source = runs.entries.sources[begin];
      row = values + source * runs.values.width;
      factor = weights[begin];
    } else if (end - begin <= kPieceIds) {
      (runs.gate ? SumEntries<Sum, true> : SumEntries<Sum, false>)(runs, prefetcher, begin, end,
                                                                   staged);
    } else if (run != range.first || !range.first_is_staged) {
      return run;
    }
    consume(run, row, factor, source);
    begin = end;
  }
  return range.last;
}

}  // namespace embag::EMBAG_ISA
