#include "ffi/cpu/ops/transpose.h"

#include "ffi/cpu/ops/ops.h"
#include "ffi/cpu/ops/radix.h"

namespace embag {
namespace {

template <typename Id>
int64_t MakeKeys(const Bags bags, uint64_t* keys, int32_t* bag_at) {
  const auto* ids = static_cast<const Id*>(bags.ids);
  int64_t count = 0, position = 0;
  for (int64_t bag = 0; bag < bags.num_bags; ++bag) {
    for (const int64_t end = bags.Begin(bag + 1); position < end; ++position) {
      const int64_t id = ids[position];
      bag_at[position] = bag;
      keys[count] = static_cast<uint64_t>(id) << 32 | position;
      count += bags.Counts(id);
    }
  }
  return count;
}

}  // namespace

Transposed Transpose(const Bags& bags, void* scratch, Threads& threads) {
  static_assert(kScratchBytesPerId == 2 * sizeof(uint64_t) + 4 * sizeof(int32_t));
  const int64_t slots = bags.End() + 1;
  auto* keys = static_cast<uint64_t*>(scratch);
  auto* spare = keys + slots;
  auto* bag_at = reinterpret_cast<int32_t*>(spare + slots);
  auto* entry_bags = bag_at + slots;
  auto* offsets = entry_bags + slots;
  auto* rows = reinterpret_cast<uint32_t*>(offsets + slots);

  const int64_t count =
      bags.wide_ids ? MakeKeys<int64_t>(bags, keys, bag_at) : MakeKeys<int32_t>(bags, keys, bag_at);
  SortByRow(keys, spare, count, bags.num_rows, threads);

  const int64_t runs = FindRuns(keys, count, rows, offsets, [&](int64_t entry, int32_t position) {
    entry_bags[entry] = bag_at[position];
  });
  return {count, runs, rows, offsets, entry_bags, keys, spare};
}

}  // namespace embag
