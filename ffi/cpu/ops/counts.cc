// Counts of valid ids: in each bag for a mean, and of each row for scale_grad_by_freq.
#include <algorithm>

#include "ffi/cpu/ops/offsets.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

template <typename Id>
int32_t CountIds(const BagCSR& bags, int64_t begin, int64_t end) {
  const IsValidId<Id> is_valid(bags);
  const auto* ids = static_cast<const Id*>(bags.ids);
  int32_t count = 0;
  for (int64_t i = begin; i < end; ++i) count += is_valid(ids[i]);
  return count;
}

template <typename Id>
void CountEachBag(const BagCSR bags, int32_t* out) {
  const bool all_valid = CountIds<Id>(bags, 0, bags.End()) == bags.End();
  for (int64_t bag = 0; bag < bags.num_bags; ++bag) {
    const int64_t begin = bags.Begin(bag), end = bags.Begin(bag + 1);
    out[bag] = all_valid ? end - begin : CountIds<Id>(bags, begin, end);
  }
}

}  // namespace

void BagSizes(const CountJob& job, Threads&) {
  if (!Summarize(job.bags).valid) {
    std::fill_n(job.out, job.bags.num_bags, 0);
    return;
  }
  (job.bags.wide_ids ? CountEachBag<int64_t> : CountEachBag<int32_t>)(job.bags, job.out);
}

void IdCounts(const CountJob& job, void* scratch, Threads& threads) {
  std::fill_n(job.out, job.bags.num_ids, 0);
  const SortedGrad runs = SortBags(ValidOrEmpty(job.bags), scratch, threads).runs;
  const int32_t* positions = runs.entries.bag_ids;
  for (int64_t run = 0; run < runs.capacity; ++run) {
    const int32_t begin = runs.offsets[run], end = runs.offsets[run + 1];
    for (int64_t entry = begin; entry < end; ++entry) job.out[positions[entry]] = end - begin;
  }
}

}  // namespace embag
