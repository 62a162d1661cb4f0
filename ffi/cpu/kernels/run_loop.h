// The loop over a step's runs. It hands each run's sum to a consumer as a row and a
// factor. For a run of one entry, those are a row of the values and the entry's weight, so nothing
// is copied. A longer run is summed into a buffer, and its factor is 1.
#pragma once

#include "ffi/cpu/kernels/column_loops.h"
#include "ffi/cpu/kernels/kernels.h"
#include "ffi/cpu/kernels/prefetch.h"
#include "ffi/cpu/kernels/short_runs.h"
#include "ffi/cpu/kernels/weights.h"

namespace embag::EMBAG_ISA {

// Sums entries [begin, end) into `out`, a tile of columns at a time.
template <typename Sum, typename TileT, bool kAtArgmax>
void SumEntries(const SortedGrad& runs, const Prefetcher<int32_t>& given_prefetcher, int64_t begin,
                int64_t end, Sum* __restrict out) {
  constexpr int N = TileT::kLanes;
  using V = Carried<Sum, N>;
  const Prefetcher<int32_t> prefetcher = given_prefetcher;
  const DenseView values = runs.values;
  const Weights<Sum> weights(runs.entries.weights);
  const TileT tile{values.width < TileT::kCapacity ? values.width : TileT::kCapacity};
  for (int64_t column = 0;;) {
    V sums[TileT::kVectors] = {};
    for (int64_t entry = begin; entry < end; ++entry) {
      prefetcher.template Fetch<TileT::kCapacity * sizeof(Sum)>(entry, column * sizeof(Sum));
      const auto bag = static_cast<uint32_t>(runs.entries.bag_ids[entry]);
      if (bag >= values.rows) continue;
      EMBAG_UNROLL for (int v = 0; v < TileT::kVectors; ++v) {
        const int64_t element = bag * values.stride + column + tile.Offset(v);
        const V term =
            weights[entry] * LoadBytes<V>(static_cast<const Sum*>(values.data) + element);
        if constexpr (kAtArgmax) {
          const auto argmax = LoadLaneInts<Sum, N>(runs.argmax + element);
          sums[v] += argmax == runs.entries.position_in_bag[entry] ? term : V{};
        } else {
          sums[v] += term;
        }
      }
    }
    EMBAG_UNROLL for (int v = 0; v < TileT::kVectors; ++v) {
      StoreBytes(sums[v], out + column + tile.Offset(v));
    }
    const int64_t last_column = values.width - tile.columns;
    if (TileT::kWholeRow || column == last_column) return;
    column = column + tile.columns < last_column ? column + tile.columns : last_column;
  }
}

template <typename Sum>
__attribute__((noinline)) auto* SumEntriesFor(const SortedGrad& runs) {
  using Ts = Types<Sum, Sum, int32_t>;
  if (runs.argmax) {
    return WithTile<Ts, 4>(runs.values.width,
                           [](auto tile) { return &SumEntries<Sum, decltype(tile), true>; });
  }
  return WithTile<Ts, 8>(runs.values.width,
                         [](auto tile) { return &SumEntries<Sum, decltype(tile), false>; });
}

// Calls consume(run, row, factor) for each run, whose sum is factor * row. The row may be the first
// of the range's buffer. `width` is that of the values. Returns as a StepKernel does.
template <typename Sum, typename Width, typename Consume>
EMBAG_INLINE int64_t ForRuns(const SortedGrad& runs, Width width, RunRange range, Consume consume) {
  const auto* values = static_cast<const Sum*>(runs.values.data);
  auto* run_sum = static_cast<Sum*>(range.buffer);
  const Weights<Sum> weights(runs.entries.weights);
  int64_t begin = runs.Start(range.first);
  const Prefetcher<int32_t> prefetcher(runs.entries.bag_ids, runs.values, begin,
                                       runs.Start(range.last), runs.values.RowBytes());

  auto* const sum_entries = SumEntriesFor<Sum>(runs);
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
    if (run < block_last) {
      row = reinterpret_cast<const Sum*>(block.sums) + (run - block_first) * width;
    } else if (!runs.offsets) {
      row = values + run * runs.values.stride;
    } else if (end - begin == 1 && !runs.argmax &&
               static_cast<uint32_t>(runs.entries.bag_ids[begin]) < runs.values.rows) {
      prefetcher.template Fetch<Width{} * sizeof(Sum)>(begin, 0);
      row = values + runs.entries.bag_ids[begin] * runs.values.stride;
      factor = weights[begin];
    } else if (end - begin <= kPieceIds) {
      sum_entries(runs, prefetcher, begin, end, run_sum);
    } else if (run != range.first || !range.first_is_summed) {
      return run;
    }
    consume(run, row, factor);
    begin = end;
  }
  return range.last;
}

}  // namespace embag::EMBAG_ISA
