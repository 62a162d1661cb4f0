// Lists a lookup's ids as the entries of its table's gradient.
#include <algorithm>

#include "ffi/cpu/ops/offsets.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

template <typename Id>
void WriteKeys(const BagCSR& bags, int64_t begin, int64_t end, uint32_t* __restrict keys) {
  const IsValidId<Id> is_valid(bags);
  const auto* ids = static_cast<const Id*>(bags.ids);
  for (int64_t i = begin; i < end; ++i) keys[i] = is_valid(ids[i]) ? uint32_t(ids[i]) + 1 : 0;
}

template <typename Sum>
void ListBags(const EntriesJob job, int64_t first, int64_t last) {
  const BagCSR& bags = job.gradient.bags;
  const auto write_keys = bags.wide_ids ? WriteKeys<int64_t> : WriteKeys<int32_t>;
  write_keys(bags, bags.Begin(first), bags.Begin(last), job.keys);
  if (!job.out.weights && !job.out.position_in_bag && !job.gradient.divisors) {
    return WriteBagIds(bags, first, last, job.out.bag_ids);
  }
  for (int64_t bag = first; bag < last; ++bag) {
    for (int64_t i = bags.Begin(bag), end = bags.Begin(bag + 1); i < end; ++i) {
      WriteEntry<Sum>(job.gradient, i, bag, job.out, i);
    }
  }
}

template <typename Sum>
void List(EntriesJob job, Threads& threads) {
  const BagCSR bags = job.gradient.bags = ValidOrEmpty(job.gradient.bags);
  const int64_t used = bags.End(), unused = job.out.size - used;
  const int64_t bytes = (used + bags.num_bags) * kOverheadBytes / 4;
  ParallelRanges(threads, bytes, bags.num_bags,
                 [&](int64_t first, int64_t last) { ListBags<Sum>(job, first, last); });
  std::fill_n(job.keys + used, unused, 0);
  std::fill_n(job.out.bag_ids + used, unused, -1);
  if (job.out.weights) std::fill_n(static_cast<Sum*>(job.out.weights) + used, unused, 0);
  if (job.out.position_in_bag) std::fill_n(job.out.position_in_bag + used, unused, 0);
}

}  // namespace

void ListEntries(const EntriesJob& job, Threads& threads) {
  (job.gradient.accumulation_type == Float::kF64 ? List<double> : List<float>)(job, threads);
}

}  // namespace embag
