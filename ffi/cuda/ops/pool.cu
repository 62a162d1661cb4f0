// The forward pass: each bag's weighted sum of rows.
#include "ffi/cuda/kernels/dispatch.cuh"
#include "ffi/cuda/kernels/gather.cuh"
#include "ffi/cuda/kernels/long_segments.cuh"
#include "ffi/cuda/ops/offsets.cuh"
#include "ffi/cuda/ops/ops.h"

namespace embag::cuda {
namespace {

template <typename S>
struct SumReducer {
  using Sum = typename S::Sum;
  static constexpr int kLanes = S::kLanes;
  static constexpr int kResident = S::kIsLarge ? kThreadsAt64Registers : kThreadsAt48Registers;
  using Total = Pack<Sum, kLanes>;

  Gather<S, BagIds> gather;
  const void* divisors;
  bool nan_on_bad_id;

  explicit SumReducer(const PoolJob& job)
      : gather{BagIds(job.bags), Table(job.table), job.weights},
        divisors(job.divisors),
        nan_on_bad_id(job.nan_on_bad_id) {}

  // A zero divisor leaves zeros, unless a bad id makes them NaN.
  EMBAG_DEVICE Total Reduce(uint32_t bag, Range range, uint32_t column) const {
    const bool is_void = Divisor(bag) == 0;
    Total total{};
    const bool bad = gather.template AddRows<4>(range, column, total);
    return bad && nan_on_bad_id ? NaNs<Sum, kLanes>() : is_void ? Total{} : total;
  }

  EMBAG_DEVICE Sum Divisor(uint32_t bag) const {
    return divisors ? static_cast<const Sum*>(divisors)[bag] : 1;
  }
};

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
