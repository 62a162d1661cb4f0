// Column-wise maxima of rows.
#include "ffi/cuda/kernels/dispatch.cuh"
#include "ffi/cuda/kernels/reducers.cuh"
#include "ffi/cuda/ops/offsets.cuh"
#include "ffi/cuda/ops/ops.h"

namespace embag::cuda {
namespace {

template <typename S>
void MaxAs(S, const PoolJob job, const Segments& bags, Call& call) {
  const auto totals = ReduceLongSegments(MaxReducer<S>(job), bags, job.table.width, call);
  const auto each = [=] __device__(uint32_t bag, uint32_t pack) {
    constexpr int N = S::kLanes;
    const Segments& segments = totals.slots.segments;
    const auto total = totals(bag, pack);
    const bool is_nan = (total.bad && job.nan_on_bad_id) || segments.Faulty();
    WriteConverted(is_nan ? NaNs<typename S::Sum, N>() : total.best, job.out, bag, pack * N);
    if (!job.out_argmax) return;
    const uint32_t begin = segments.Of(bag).begin;
    Pack<int32_t, N> argmax;
    EMBAG_UNROLL for (int lane = 0; lane < N; ++lane) {
      argmax[lane] =
          total.ends[lane] == 0 ? -1 : static_cast<int32_t>(total.ends[lane] - 1 - begin);
    }
    Write(argmax, job.out_argmax + bag * job.out.width + pack * N);
  };
  ForEachPack<MaxReducer<S>::kResident>(call, bags.count, totals.slots.packs, each);
}

}  // namespace

void PoolMax(const PoolJob& job, Call& call) {
  if (job.out.Bytes() == 0) return;
  const Segments segments = CheckedSegments(job.bags, call);
  const int lanes = CommonLanes({job.table, job.out, Int32sLike(job.out, job.out_argmax)});
  WithTableShape(job.table.type, job.accumulation_type, lanes,
                 [&](auto shape) { MaxAs(shape, job, segments, call); });
}

}  // namespace embag::cuda
