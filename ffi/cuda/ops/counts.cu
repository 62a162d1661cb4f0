// Counts of valid ids: in each bag for a mean, and of each row for scale_grad_by_freq.
#include "ffi/cuda/kernels/long_segments.cuh"
#include "ffi/cuda/ops/offsets.cuh"
#include "ffi/cuda/ops/ops.h"
#include "ffi/cuda/ops/sort.cuh"

namespace embag::cuda {
namespace {

struct CountReducer {
  using Total = Pack<int32_t, 1>;
  static constexpr int kLanes = 1;
  static constexpr int kResident = kThreadsAt40Registers;

  BagCSR bags;

  EMBAG_DEVICE Total Reduce(uint32_t, Range range, uint32_t) const {
    int32_t count = 0;
    _Pragma("unroll 8") for (uint32_t at = range.begin; at < range.end; ++at) {
      count += bags.IsValid(bags.Id(at));
    }
    return {count};
  }
};

}  // namespace

Segments CheckedSegments(const BagCSR& bags, Call& call) {
  if (!bags.offsets) return {bags.num_bags, bags.num_ids, nullptr, bags.bag_size};
  Segments segments{bags.num_bags, bags.num_ids, bags.offsets};
  if (bags.offsets_checked) return segments;
  int32_t* fault = call.Take<int32_t>(1);
  call.Clear(fault, sizeof *fault);
  ForEach(call, bags.num_bags + 1, [bags, fault] __device__(int64_t i) {
    if (IsBadOffset(bags, i)) atomicOr(fault, 1);
  });
  segments.fault = fault;
  return segments;
}

void BagSizes(const CountJob& job, Call& call) {
  const Segments bags = CheckedSegments(job.bags, call);
  const auto totals = ReduceLongSegments(CountReducer{job.bags}, bags, 1, call);
  int32_t* out = job.out;
  ForEach(call, bags.count, [=] __device__(int64_t bag) { out[bag] = totals(bag, 0)[0]; });
}

void IdCounts(const CountJob& job, Call& call) {
  const Keys unsorted = KeysOfBags(job.bags, CheckedSegments(job.bags, call), call);
  const SortedGrad runs = RoomForRuns(unsorted, call);
  const Keys keys = SortIntoRuns(unsorted, runs, call);
  int32_t* out = job.out;
  ForEach(call, keys.size, [=] __device__(int64_t entry) {
    const int32_t* end = runs.offsets + keys.run_numbers[entry];
    out[keys.positions[entry]] = keys.Kept(entry) ? end[0] - end[-1] : 0;
  });
}

}  // namespace embag::cuda
