// Column-wise maxima of rows.
#include "ffi/cuda/kernels/dispatch.cuh"
#include "ffi/cuda/kernels/gather.cuh"
#include "ffi/cuda/kernels/long_segments.cuh"
#include "ffi/cuda/ops/offsets.cuh"
#include "ffi/cuda/ops/ops.h"

namespace embag::cuda {
namespace {

// The first of tied positions wins, and so does the first NaN.
template <typename Sum, int N>
struct Maxima {
  Pack<Sum, N> best;
  Pack<uint32_t, N> ends;  // one past the winner's position, or 0 if there is none
  uint32_t bad;

  EMBAG_DEVICE void Offer(int lane, Sum value, uint32_t end) {
    const Sum old = best[lane];
    const bool keeps = end == 0 || (ends[lane] != 0 && (value <= old || old != old));
    best[lane] = keeps ? old : value;
    ends[lane] = keeps ? ends[lane] : end;
  }
};

template <typename Sum, int N>
EMBAG_DEVICE void Merge(Maxima<Sum, N>& total, const Maxima<Sum, N>& later) {
  EMBAG_UNROLL for (int lane = 0; lane < N; ++lane) {
    total.Offer(lane, later.best[lane], later.ends[lane]);
  }
  total.bad |= later.bad;
}

template <typename S>
struct MaxReducer {
  using Sum = typename S::Sum;
  static constexpr int kLanes = S::kLanes;
  static constexpr int kResident = kThreadsAt64Registers;
  using Total = Maxima<Sum, kLanes>;
  static_assert(sizeof(Total) <= kForMaxima.partial_rows * kLanes * sizeof(Sum));

  Gather<S, BagIds> gather;

  explicit MaxReducer(const PoolJob& job)
      : gather{BagIds(job.bags), Table(job.table), job.weights} {}

  EMBAG_DEVICE Total Reduce(uint32_t, Range range, uint32_t column) const {
    Total total{};
    const auto add = [&](uint32_t position, Sum weight, const Pack<Sum, kLanes>& row, uint32_t id) {
      EMBAG_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        total.Offer(lane, weight * row[lane], id == kSkippedRow ? 0 : position + 1);
      }
    };
    total.bad = gather.template ForRows<(kLanes == 8 ? 2 : 4)>(range, column, add);
    return total;
  }
};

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
