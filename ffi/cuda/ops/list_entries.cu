// Lists a lookup's ids as the entries of its table's gradient.
#include "ffi/cuda/ops/offsets.cuh"
#include "ffi/cuda/ops/ops.h"

namespace embag::cuda {
namespace {

template <typename Sum>
void ListAs(const EntriesJob job, Call& call) {
  const Segments bags = CheckedSegments(job.gradient.bags, call);
  ForEach(call, job.out.size, [=] __device__(int64_t position) {
    const int64_t bag = bags.At(position);
    const int64_t id = bag < bags.count ? job.gradient.bags.Id(position) : -1;
    job.keys[position] = job.gradient.bags.IsValid(id) ? id + 1 : 0;
    if (bag < bags.count) return WriteEntry<Sum>(job.gradient, position, bag, job.out, position);
    job.out.bag_ids[position] = -1;
    if (job.out.weights) static_cast<Sum*>(job.out.weights)[position] = 0;
    if (job.out.position_in_bag) job.out.position_in_bag[position] = 0;
  });
}

}  // namespace

void ListEntries(const EntriesJob& job, Call& call) {
  (job.gradient.accumulation_type == Float::kF64 ? ListAs<double> : ListAs<float>)(job, call);
}

}  // namespace embag::cuda
