#include "ffi/cpu/kernels/short_runs.h"

namespace embag::EMBAG_ISA {
namespace {

// Sums `size` entries from `begin` on into a row of `out` for each run. After every entry it stores
// the run's sum so far, so it never branches on a run's end. continues[i] is 0 for a run's first
// entry and -1 for the others, and so is a mask that resets the sum.
template <typename TileT>
void SumMarked(const SortedGrad& runs, const Prefetcher<int32_t> prefetcher, int64_t begin,
               int64_t size, const int8_t* continues, float* __restrict out) {
  constexpr int N = TileT::kLanes;
  using V = Vec<float, N>;
  using Bits = Vec<int32_t, N>;
  const auto* values = static_cast<const float*>(runs.values.data);
  const int32_t* bag_ids = runs.entries.bag_ids;
  const int64_t width = runs.values.width, stride = runs.values.stride, num_bags = runs.values.rows;
  const Weights<float> weights(runs.entries.weights);
  const TileT tile{width};
  V sums[TileT::kVectors] = {};
  for (int64_t entry = begin, at = -width; entry < begin + size; ++entry) {
    prefetcher.template Fetch<TileT::kCapacity * sizeof(float)>(entry, 0);
    const int32_t keep = continues[entry - begin];
    const int64_t bag = static_cast<uint32_t>(bag_ids[entry]);
    at += width & ~int64_t{keep};
    EMBAG_UNROLL for (V& sum : sums) sum = BitCast<V>(BitCast<Bits>(sum) & keep);
    if (__builtin_expect(bag < num_bags, 1)) {
      EMBAG_UNROLL for (int v = 0; v < TileT::kVectors; ++v) {
        sums[v] += weights[entry] * LoadBytes<V>(values + bag * stride + tile.Offset(v));
      }
    }
    EMBAG_UNROLL for (int v = 0; v < TileT::kVectors; ++v) {
      StoreBytes(sums[v], out + at + tile.Offset(v));
    }
  }
}

}  // namespace

int64_t ShortRuns::Sum(const SortedGrad& runs, const Prefetcher<int32_t>& prefetcher, int64_t first,
                       int64_t last) {
  const int64_t most = last - first < kMaxRuns ? last - first : kMaxRuns, begin = runs.Start(first);
  int64_t count = 0, size = 0;
  int32_t starts[kMaxRuns];
  for (; count < most; ++count) {
    const int64_t end = runs.Start(first + count + 1) - begin;
    if (static_cast<uint64_t>(end - size - 1) >= kMaxLength) break;
    starts[count] = size;
    size = end;
  }
  int8_t continues[kMaxRuns * kMaxLength];
  __builtin_memset(continues, -1, size);
  for (int64_t run = 0; run < count; ++run) continues[starts[run]] = 0;
  WithTile<Types<float, float, int32_t>, kMaxWidth / kFullLanes<float>>(
      runs.values.width, [&](auto tile) {
        SumMarked<decltype(tile)>(runs, prefetcher, begin, size, continues, sums);
      });
  return count;
}

}  // namespace embag::EMBAG_ISA
