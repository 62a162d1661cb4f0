// The loop over bags that sums and maxima share. A reducer says how rows combine:
//
//   Reducer(job, tile)                    starts an empty result
//   Add(row, element, position, in_bag)   adds a row. `element` is its flat index in the table, and
//                                         the others are its id's positions in the batch and the
//                                         bag
//   Finish(bag, column)                   writes the result
#pragma once

#include "ffi/common/jobs.h"
#include "ffi/cpu/kernels/prefetch.h"
#include "ffi/cpu/kernels/rows.h"

namespace embag::EMBAG_ISA {

// A PoolKernel. Pass kPadded = false only if no row of the table is the padding id.
template <typename Ts, typename TileT, typename Reducer, bool kPadded = true>
__attribute__((noinline)) bool ReduceBags(const PoolJob& given_job, int64_t first, int64_t last) {
  using Element = typename Ts::Element;
  const PoolJob job = given_job;  // A local copy cannot alias the stores, so it stays in registers.
  const auto* table = static_cast<const Element*>(job.table.data);
  const auto* ids = static_cast<const typename Ts::Id*>(job.bags.ids);
  const int64_t width = job.table.width;
  const TileT tile{width < TileT::kCapacity ? width : TileT::kCapacity};
  const auto bytes_of = [&](int64_t columns) { return BytesOf<Element>(job.table, columns); };
  constexpr int64_t kFetchBytes = (TileT::kCapacity * kMostBits<Element> + 7) / 8;
  const Prefetcher<typename Ts::Id> prefetcher(ids, job.table, job.bags.Begin(first),
                                               job.bags.Begin(last), bytes_of(tile.columns));

  bool bad = false;
  int64_t begin = job.bags.Begin(first);
  for (int64_t bag = first; bag < last; ++bag) {
    const int64_t end = job.bags.Begin(bag + 1);
    for (int64_t column = 0;;) {
      Reducer reducer(job, tile);
      const auto add = [&](int64_t position) EMBAG_INLINE_LAMBDA {
        const int64_t id = ids[position];
        if (__builtin_expect(kPadded ? job.bags.IsValid(id) : job.bags.InRange(id), 1)) {
          const int64_t element = id * job.table.stride + column;
          reducer.Add(RowOf(table, job.table, id) + column, element, position, position - begin);
        } else {
          bad |= job.bags.IsBad(id);
        }
      };
      int64_t position = begin;
      for (const int64_t stop = end < prefetcher.Stop() ? end : prefetcher.Stop(); position < stop;
           ++position) {
        prefetcher.template FetchBeforeStop<kFetchBytes, kIsCodes<Element>>(position,
                                                                            bytes_of(column));
        add(position);
      }
      for (; position < end; ++position) add(position);
      reducer.Finish(bag, column);
      // The last tile overlaps the one before it, as the last vector does within a tile.
      const int64_t last_column = width - tile.columns;
      if (TileT::kWholeRow || column == last_column) break;
      column = column + tile.columns < last_column ? column + tile.columns : last_column;
    }
    begin = end;
  }
  return bad;
}

}  // namespace embag::EMBAG_ISA
