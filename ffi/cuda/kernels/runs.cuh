// Sums a sorted gradient's runs, with the work divided by entries.
//
// The shapes allow a run for each entry, but skewed ids make far fewer runs, and the host cannot
// know how many. So the entries are cut into slices of kPiece, and each slice's workers take the
// runs that end in it. long_segments.cuh has already summed all but the first piece of a long run,
// so every worker has fewer than 2 * kPiece entries to sum, however skewed the ids are.
#pragma once

#include "ffi/common/run_jobs.h"
#include "ffi/cuda/kernels/gather.cuh"
#include "ffi/cuda/kernels/long_segments.cuh"

namespace embag::cuda {

template <typename S>
struct RunReducer {
  using Sum = typename S::Sum;
  static constexpr int kLanes = S::kLanes;
  static constexpr int kResident = S::kIsLarge ? kThreadsAt64Registers : kThreadsAt40Registers;
  using Total = Pack<Sum, kLanes>;

  Gather<S, EntryIds> gather;
  const int32_t* argmax;
  int64_t width;
  const int32_t* position_in_bag;
  bool stored;  // whether there are no entries, and the values are the runs' sums

  explicit RunReducer(const SortedGrad& runs)
      : gather{{runs.entries.bag_ids, uint32_t(runs.values.rows)},
               Table(runs.values),
               runs.entries.weights},
        argmax(runs.argmax),
        width(runs.values.width),
        position_in_bag(runs.entries.position_in_bag),
        stored(!runs.offsets) {}

  // In a tall table most runs have one or two entries, so a round takes only two.
  EMBAG_DEVICE Total Reduce(uint32_t run, Range range, uint32_t column) const {
    if (stored)
      return Decode<Sum>(ReadRow<typename S::Element, kLanes>(gather.table, run, column),
                         gather.table.type);
    if (argmax) return ReduceAtArgmax(range, column);
    Total total{};
    gather.template AddRows<2>(range, column, total);
    return total;
  }

  EMBAG_DEVICE Total ReduceAtArgmax(Range range, uint32_t column) const {
    Total total{};
    const auto add = [&](uint32_t entry, Sum weight, const Total& row, uint32_t bag) {
      if (bag == kSkippedRow) return;
      const auto winners = Read<Pack<int32_t, kLanes>>(argmax + bag * width + column);
      const int32_t in_bag = position_in_bag[entry];
      EMBAG_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        if (winners[lane] == in_bag) total[lane] += weight * row[lane];
      }
    };
    gather.template ForRows<1>(range, column, add);
    return total;
  }
};

inline Segments SegmentsOf(const SortedGrad& runs) {
  if (!runs.offsets) return {runs.capacity, runs.capacity, nullptr, 1};
  return {runs.capacity, runs.entries.size, runs.offsets};
}

// Says which runs each worker takes. A worker is the group of threads that covers one row's
// columns. Every run goes to exactly one worker, even if the offsets are corrupt.
class Workers {
 public:
  template <typename Total>
  Workers(const SortedGrad& runs, const Slots<Total>& slots)
      : runs_(runs),
        slices_(std::max<int64_t>(CeilDiv(slots.segments.terms, kPiece), 1)),
        holders_(slots.holders) {
    // A slice gets eight workers, which together read one 32-byte sector of each array. It gets
    // more if the batch is too small to fill the GPU, and fewer if workers would outnumber runs.
    const auto wants_more = [&] { return shift_ < 3 || int64_t{size()} * slots.packs < kFullGpu; };
    while (1u << shift_ < kPiece && 2 * size() <= runs.capacity && wants_more()) ++shift_;
  }

  EMBAG_INLINE uint32_t size() const { return slices_ << shift_; }

  // A slice's workers take its runs in turn.
  template <typename F>
  EMBAG_DEVICE void ForRunsInUse(uint32_t worker, F f) const {
    const uint32_t slice = worker >> shift_, per_slice = 1u << shift_, end = FirstRun(slice + 1);
    const uint32_t first = FirstRun(slice) + (worker & (per_slice - 1));
    _Pragma("unroll 1") for (uint32_t run = first; run < end; run += per_slice) f(run);
  }

  template <typename F>
  EMBAG_DEVICE void ForUnusedRuns(uint32_t worker, F f) const {
    _Pragma("unroll 1") for (uint32_t run = InUse() + worker; run < runs_.capacity; run += size())
        f(run);
  }

 private:
  static constexpr int64_t kFullGpu = 1 << 17;  // about the threads that an H100 holds at once

  EMBAG_DEVICE uint32_t InUse() const { return runs_.Count(); }

  // The first run that ends in this slice. holders_ is null only if each run is one entry, or if
  // all the entries lie in the first slice.
  EMBAG_DEVICE uint32_t FirstRun(uint32_t slice) const {
    if (slice == 0) return 0;
    if (slice == slices_) return InUse();
    return Min(holders_ ? holders_[slice] : slice * kPiece, InUse());
  }

  SortedGrad runs_;
  uint32_t slices_;
  const uint32_t* holders_;
  int shift_ = 0;  // A slice has 2^shift_ workers.
};

}  // namespace embag::cuda
