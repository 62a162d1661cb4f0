// Reduces each bag or run with no atomics, in an order that depends only on that segment's length.
//
// A segment is cut into pieces of kPiece terms, from its start. The kernel that uses its total
// reduces the first piece. Two kernels run before it, so that a long segment spreads over the GPU:
//
//   1. Each later piece is reduced into slot (the piece's first position) / kPiece. No two pieces
//      share a slot, because at least kPiece terms lie between their starts.
//   2. Where a segment has more than kFewSlots slots, a block merges them into the first of them.
//
// With pieces of 4, the offsets [0, 3, 14, 16] give the middle segment the pieces [3, 7), [7, 11)
// and [11, 14). The last two go to the slots 1 and 2.
//
// A reducer says what the terms are:
//
//   Total                            kLanes columns' result; Total{} is that of no terms
//   Reduce(segment, range, column)   the Total of a range of the segment's terms
//   kResident                        how many threads of its kernels must fit on an SM
//
// The function Merge(total, later) adds the Total of the terms that come next.
#pragma once

#include "ffi/cuda/kernels/segments.cuh"
#include "ffi/cuda/scratch.h"

namespace embag::cuda {

inline constexpr uint32_t kFewSlots = 32;
// A block merges one segment's slots in this many shares, for up to kPacksMerged packs.
inline constexpr int kShares = 32;
inline constexpr int kPacksMerged = kBlockThreads / kShares;

template <typename T, int N>
EMBAG_DEVICE void Merge(Pack<T, N>& total, const Pack<T, N>& later) {
  EMBAG_UNROLL for (int lane = 0; lane < N; ++lane) total[lane] += later[lane];
}

template <typename Total>
struct Slots {
  Segments segments;
  uint32_t count = 0;  // of slots; 0 if no segment can be longer than a piece
  uint32_t packs = 0;
  uint32_t* holders = nullptr;  // the segment that holds position slot * kPiece
  Total* totals = nullptr;      // `packs` for each slot

  EMBAG_DEVICE Total* At(uint32_t slot, uint32_t pack) const {
    return totals + uint64_t{slot} * packs + pack;
  }
  // Returns a segment's slots, or an empty range if corrupt offsets left one of them unfilled.
  EMBAG_DEVICE Range Of(uint32_t segment, Range terms) const {
    if (terms.Size() <= kPiece) return {};
    const uint32_t first = terms.begin / kPiece + 1, end = first + (terms.Size() - 1) / kPiece;
    return {first, holders[first] == segment && holders[end - 1] == segment ? end : first};
  }
  template <int kUnrolled>
  EMBAG_DEVICE void MergeInto(Total& total, Range slots, uint32_t pack) const {
    _Pragma("unroll kUnrolled") for (uint32_t slot = slots.begin; slot < slots.end; ++slot) {
      Merge(total, Read<Total>(At(slot, pack)));
    }
  }
};

// Gives each segment's total: it reduces the first piece, and merges in the filled slots.
template <typename Reducer>
struct Totals {
  using Total = typename Reducer::Total;

  Reducer reducer;
  Slots<Total> slots;

  EMBAG_DEVICE Total operator()(uint32_t segment, uint32_t pack) const {
    const Range terms = slots.segments.Of(segment);
    Total total = reducer.Reduce(segment, terms.Part(0, kPiece), pack * Reducer::kLanes);
    if (terms.Size() > kPiece) {
      const Range later = slots.Of(segment, terms);
      slots.template MergeInto<2>(total, later.Size() > kFewSlots ? later.Part(0, 1) : later, pack);
    }
    return total;
  }
};

// Step 2. Every kFewSlots-th slot gets a block, so a segment with more than kFewSlots slots has at
// least one. The first of a segment's blocks merges its slots, and the other blocks exit.
template <typename Total>
__global__ void __launch_bounds__(kBlockThreads, 1)
    MergeKernel(const __grid_constant__ Slots<Total> slots, Tiles tiles) {
  __shared__ Total shares[kShares][kPacksMerged];
  const uint32_t slot = tiles.Work() * kFewSlots, segment = slots.holders[slot];
  if (segment == slots.segments.count) return;
  const Range segment_slots = slots.Of(segment, slots.segments.Of(segment));
  if (segment_slots.Size() <= kFewSlots || slot - segment_slots.begin >= kFewSlots) return;

  const uint32_t pack = tiles.ThreadPack(), share = threadIdx.y;
  Total total{};
  const Range share_slots = segment_slots.Part(share, CeilDiv(segment_slots.Size(), kShares));
  // Subtotals keep the chains of additions short, and so their rounding errors small.
  for (uint32_t part = 0; pack < slots.packs && part * kPiece < share_slots.Size(); ++part) {
    Total subtotal{};
    slots.template MergeInto<8>(subtotal, share_slots.Part(part, kPiece), pack);
    Merge(total, subtotal);
  }
  shares[share][threadIdx.x] = total;
  __syncthreads();
  if (share > 0 || pack >= slots.packs) return;
  _Pragma("unroll 4") for (int later = 1; later < kShares; ++later) {
    Merge(total, shares[later][threadIdx.x]);
  }
  Write(total, slots.At(segment_slots.begin, pack));
}

template <typename Reducer>
void FillSlots(const Totals<Reducer> totals, Call& call) {
  const auto fill = [=] __device__(uint32_t slot, uint32_t pack) {
    const auto& slots = totals.slots;
    const uint32_t segment = slots.segments.At(slot * kPiece);
    if (pack == 0) slots.holders[slot] = segment;
    if (segment == slots.segments.count) return;
    const Range terms = slots.segments.Of(segment);
    const uint32_t number = slot - terms.begin / kPiece;
    const Range piece = terms.Part(number, kPiece);
    if (number == 0 || piece.Size() == 0) return;
    Write(totals.reducer.Reduce(segment, piece, pack * Reducer::kLanes), slots.At(slot, pack));
  };
  ForEachPack<Reducer::kResident>(call, totals.slots.count, totals.slots.packs, fill);
}

// Queues steps 1 and 2, unless the shapes rule out long segments. `width` must be above zero.
template <typename Reducer>
Totals<Reducer> ReduceLongSegments(const Reducer& reducer, const Segments& segments, int64_t width,
                                   Call& call) {
  using Total = typename Reducer::Total;
  const uint32_t longest = segments.offsets ? segments.terms : segments.length;
  Slots<Total> slots{segments};
  slots.packs = width / Reducer::kLanes;
  if (longest <= kPiece) return {reducer, slots};

  slots.count = CeilDiv(segments.terms, kPiece);
  slots.holders = call.Take<uint32_t>(slots.count);
  slots.totals = call.Take<Total>(int64_t{slots.count} * slots.packs);
  const Totals<Reducer> totals{reducer, slots};
  FillSlots(totals, call);
  if (longest > (kFewSlots + 1) * kPiece) {
    const Tiles tiles(slots.packs, kPacksMerged);
    Launch(call, CeilDiv(slots.count, kFewSlots) * tiles.count, dim3(tiles.threads, kShares),
           MergeKernel<Total>, slots, tiles);
  }
  return totals;
}

}  // namespace embag::cuda
