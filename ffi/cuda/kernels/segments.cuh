// Reduces each segment of a list, be it a bag of ids or a run of entries, in an order that follows
// from the segment alone. There are no atomics, and no thread takes more than kPiece terms a level.
//
// A segment's own threads take its first kPiece terms. Each later piece of as many is reduced
// beforehand by a block, into slot (the piece's first position) / kPiece of the next level. No two
// pieces share a slot, because each follows kPiece terms of its own segment. A segment's slots are
// neighbours, so they are in turn a segment of that level. A million terms take three levels.
//
// A reducer says what the terms are:
//
//   Total                            kLanes columns' result; Total{} is that of no terms
//   Reduce(segment, range, column)   the Total of a range of the segment's terms
//   Merge(total, later)              adds the Total of the terms that come next
#pragma once

#include "ffi/cuda/kernels/launch.cuh"
#include "ffi/cuda/scratch.h"

namespace embag::cuda {

struct Range {
  uint32_t begin;
  uint32_t end;

  EMBAG_DEVICE bool Empty() const { return begin >= end; }
  // Part number `part`, if each holds `size` terms. It is empty past the end.
  EMBAG_DEVICE Range Part(uint32_t part, uint32_t size) const {
    const uint32_t first = begin + part * size;
    return {first, first + size < end ? first + size : end};
  }
  // The slots of all the pieces but the first.
  EMBAG_DEVICE Range Above() const {
    const uint32_t first = begin / kPiece + 1;
    return {first, Empty() ? first : first + (end - begin - 1) / uint32_t{kPiece}};
  }
};

// Whatever the offsets hold, every range lies within the terms.
struct Segments {
  int64_t count = 0;
  int64_t terms = 0;
  const int32_t* offsets = nullptr;  // count + 1; null when each segment holds `length` terms
  int64_t length = 0;
  const int32_t* fault = nullptr;  // If it points to anything but 0, all the segments are empty.

  EMBAG_DEVICE bool Faulty() const { return fault && *fault; }
  EMBAG_DEVICE uint32_t Start(int64_t segment) const {
    return offsets ? Min(static_cast<uint32_t>(offsets[segment]), terms) : segment * length;
  }
  EMBAG_DEVICE uint32_t End() const { return Faulty() ? 0 : Start(count); }
  EMBAG_DEVICE Range Of(int64_t segment) const {
    const Range range{Start(segment), Start(segment + 1)};
    return Faulty() ? Range{0, 0} : range;
  }
  // The segment that holds a position, or `count` if none does.
  EMBAG_DEVICE int64_t At(int64_t position) const {
    if (position >= End()) return count;
    if (!offsets) return static_cast<uint32_t>(position) / static_cast<uint32_t>(length);
    return FirstOf(count, [&](int64_t segment) { return Start(segment + 1) > position; });
  }
};

// The threads that share a piece, for each pack of columns.
inline constexpr int kShares = kBlockThreads / kWarpThreads;

// A reducer's totals, once the later pieces of long segments have been reduced.
template <typename Reducer>
struct Totals {
  using Total = typename Reducer::Total;

  Reducer reducer;
  Segments segments;
  int64_t packs;
  Total* partials;  // the slots of each level in turn, with `packs` totals each

  EMBAG_DEVICE Total operator()(int64_t segment, int64_t pack) const {
    Range range = segments.Of(segment);
    Total total = reducer.Reduce(segment, range.Part(0, kPiece), pack * Reducer::kLanes);
    int64_t first_slot = 0, slots = segments.terms;
    while (!(range = range.Above()).Empty()) {
      MergeSlots(total, first_slot, range.Part(0, kPiece), pack);
      first_slot += slots = CeilDiv(slots, kPiece);
    }
    return total;
  }

  EMBAG_DEVICE void MergeSlots(Total& total, int64_t first_slot, Range range, int64_t pack) const {
    _Pragma("unroll 4") for (uint32_t slot = range.begin; slot < range.end; ++slot) {
      Reducer::Merge(total, Read<Total>(partials + (first_slot + slot) * packs + pack));
    }
  }
};

struct Level {
  int number = 0;  // 0 for the terms themselves
  int64_t slots = 0;
  int64_t first_slot = 0;        // in the partials
  int64_t first_slot_below = 0;  // the same for the level below, if that has slots
};

struct Piece {
  uint32_t segment;
  Range range;  // in the level below; empty if the slot is not in use
};

EMBAG_DEVICE Piece PieceFor(const Segments& segments, int level, int64_t slot) {
  int64_t position = slot;
  for (int i = 0; i < level; ++i) position *= kPiece;
  const uint32_t segment = segments.At(position);
  if (segment == segments.count) return {};
  Range range = segments.Of(segment);
  for (int i = 1; i < level; ++i) range = range.Above();
  const Range slots = range.Above();
  if (slot < slots.begin || slot >= slots.end) return {};
  return {segment, range.Part(slot - slots.begin + 1, kPiece)};
}

// A block looks up kShares slots at once, which lie `stride` apart so that a long segment spreads
// over many blocks. It then fills them in turn.
template <typename Reducer>
__global__ void EMBAG_BOUNDS PieceKernel(const __grid_constant__ Totals<Reducer> totals,
                                         Level level, int64_t stride, Tiles tiles) {
  using Total = typename Reducer::Total;
  __shared__ Piece pieces[kShares];
  __shared__ Total shares[kShares][kWarpThreads];

  const int64_t first = tiles.Work(), pack = tiles.OwnPack();
  const unsigned share = threadIdx.y;
  if (threadIdx.x == 0 && first + share * stride < level.slots) {
    pieces[share] = PieceFor(totals.segments, level.number, first + share * stride);
  }
  __syncthreads();

  const bool in_row = pack < tiles.packs;
  for (int64_t i = 0, slot = first; slot < level.slots; ++i, slot += stride) {
    const Piece piece = pieces[i];
    Total total{};
    if (!piece.range.Empty()) {
      const Range own = piece.range.Part(share, kPiece / kShares);
      if (in_row && level.number == 1) {
        total = totals.reducer.Reduce(piece.segment, own, pack * Reducer::kLanes);
      } else if (in_row) {
        totals.MergeSlots(total, level.first_slot_below, own, pack);
      }
      shares[share][threadIdx.x] = total;
      __syncthreads();
      for (int later = 1; share == 0 && later < kShares; ++later) {
        Reducer::Merge(total, shares[later][threadIdx.x]);
      }
      __syncthreads();
    }
    // A slot that is not in use is filled too, since offsets that are out of order may name it.
    if (in_row && share == 0) {
      Write(total, totals.partials + (level.first_slot + slot) * totals.packs + pack);
    }
  }
}

// Queues the reduction of the later pieces. `width` must be above zero.
template <typename Reducer>
Totals<Reducer> ReduceLongSegments(const Reducer& reducer, const Segments& segments, int64_t width,
                                   Call& call) {
  // About what an H100 runs at once. Up to here, a block gets just one slot.
  constexpr int64_t kBlocks = 1024;
  Level levels[kMaxLevels + 1] = {{0, segments.terms}};
  int top = 0;
  int64_t all_slots = 0;
  for (int64_t longest = segments.offsets ? segments.terms : segments.length; longest > kPiece;
       longest = (longest - 1) / kPiece) {
    const Level below = levels[top++];
    levels[top] = {top, CeilDiv(below.slots, kPiece), all_slots, below.first_slot};
    all_slots += levels[top].slots;
  }

  const int64_t packs = width / Reducer::kLanes;
  const Totals<Reducer> totals{reducer, segments, packs,
                               call.Take<typename Reducer::Total>(all_slots * packs)};
  const Tiles tiles(packs, kWarpThreads);
  for (int i = 1; i <= top; ++i) {
    const int64_t stride =
        std::max(CeilDiv(levels[i].slots, kShares), Min(levels[i].slots, kBlocks));
    Launch(call, stride * tiles.count, dim3(tiles.threads, kShares), PieceKernel<Reducer>, totals,
           levels[i], stride, tiles);
  }
  return totals;
}

}  // namespace embag::cuda
