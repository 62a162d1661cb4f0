// The reducers of bags, whose terms are weighted rows of a table.
#pragma once

#include "ffi/common/jobs.h"
#include "ffi/cuda/kernels/gather.cuh"
#include "ffi/cuda/kernels/long_segments.cuh"

namespace embag::cuda {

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
        total.Offer(lane, weight * row[lane], id == kNoRow ? 0 : position + 1);
      }
    };
    total.bad = gather.template ForRows<(kLanes == 8 ? 2 : 4)>(range, column, add);
    return total;
  }
};

}  // namespace embag::cuda
