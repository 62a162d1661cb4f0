// The loop that every pooling kernel shares. A reducer says how rows combine:
//
//   Reducer(job, tile)                       an empty result
//   Add(row, element, position, rank)        `row` points at table element number `element`
//   Finish(bag, column)                      writes the result
#pragma once

#include "ffi/common/jobs.h"
#include "ffi/cpu/kernels/prefetch.h"
#include "ffi/cpu/simd/vector.h"

namespace embag::EMBAG_ISA {

template <typename Ts, typename TileT, typename Reducer>
__attribute__((noinline)) bool ReduceBags(const PoolJob& shared, int64_t first, int64_t last) {
  using Element = typename Ts::Element;
  const PoolJob job = shared;  // A local copy cannot alias the stores, so it stays in registers.
  const auto* table = static_cast<const Element*>(job.table.data);
  const auto* ids = static_cast<const typename Ts::Id*>(job.bags.ids);
  const int64_t width = job.table.width;
  const TileT tile{width < TileT::kCapacity ? width : TileT::kCapacity};
  const Prefetcher<typename Ts::Id> prefetcher(
      ids, job.table, job.bags.Begin(first), job.bags.Begin(last), tile.columns * sizeof(Element));

  bool bad = false;
  int64_t begin = job.bags.Begin(first);
  for (int64_t bag = first; bag < last; ++bag) {
    const int64_t end = job.bags.Begin(bag + 1);
    for (int64_t column = 0;;) {
      Reducer reducer(job, tile);
      for (int64_t position = begin; position < end; ++position) {
        prefetcher.template Fetch<TileT::kCapacity * sizeof(Element)>(position,
                                                                      column * sizeof(Element));
        const int64_t id = ids[position];
        if (__builtin_expect(!job.bags.Counts(id), 0)) {
          bad |= job.bags.IsBad(id);
          continue;
        }
        const int64_t element = id * job.table.stride + column;
        reducer.Add(table + element, element, position, position - begin);
      }
      reducer.Finish(bag, column);
      // The last tile overlaps the one before it, as the last vector does within a tile.
      const int64_t last_column = width - tile.columns;
      if (column == last_column) break;
      column = column + tile.columns < last_column ? column + tile.columns : last_column;
    }
    begin = end;
  }
  return bad;
}

}  // namespace embag::EMBAG_ISA
