// The forward pass: each bag's weighted sum of rows.
#include "ffi/cuda/kernels/dispatch.cuh"
#include "ffi/cuda/kernels/reducers.cuh"
#include "ffi/cuda/ops/offsets.cuh"
#include "ffi/cuda/ops/ops.h"

namespace embag::cuda {
namespace {

template <typename S>
void PoolAs(S, const PoolJob& job, const Segments& bags, Call& call) {
  const auto totals = ReduceLongSegments(SumReducer<S>(job), bags, job.table.width, call);
  const auto each = [totals, out = job.out] __device__(uint32_t bag, uint32_t pack) {
    auto sums = totals(bag, pack);
    const auto divisor = totals.reducer.Divisor(bag);
    if (totals.reducer.divisors && divisor != 0) {
      EMBAG_UNROLL for (int lane = 0; lane < S::kLanes; ++lane) sums[lane] /= divisor;
    }
    if (totals.slots.segments.Faulty()) sums = NaNs<typename S::Sum, S::kLanes>();
    WriteConverted(sums, out, bag, pack * S::kLanes);
  };
  ForEachPack<SumReducer<S>::kResident>(call, bags.count, totals.slots.packs, each);
}

}  // namespace

void PoolSum(const PoolJob& job, Call& call) {
  if (job.out.Bytes() == 0) return;
  if (job.OnlyCopies()) return CopyRows(job, call);
  const Segments bags = CheckedSegments(job.bags, call);
  WithTableShape(job.table.type, job.accumulation_type, CommonLanes({job.table, job.out}),
                 [&](auto shape) { PoolAs(shape, job, bags, call); });
}

}  // namespace embag::cuda
