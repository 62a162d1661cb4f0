// Sums short runs of narrow rows without a branch that depends on their lengths. A mispredicted
// branch at the end of each run would cost more than its sum.
#pragma once

#include "ffi/common/run_jobs.h"
#include "ffi/cpu/kernels/dispatch.h"
#include "ffi/cpu/kernels/prefetch.h"
#include "ffi/cpu/kernels/weights.h"

namespace embag::EMBAG_ISA {

// A block of neighbouring runs, and their sums.
struct ShortRuns {
  static constexpr int64_t kMaxWidth = 32, kMaxRuns = 64, kMaxLength = 32;

  // Whether to sum this gradient in blocks. That does not pay if nearly every run has one entry:
  // such a run needs no sum, and the branch that tests for it is then predicted well.
  EMBAG_INLINE static bool Suit(const SortedGrad& runs) {
    return runs.offsets && !runs.argmax && runs.values.type == Float::kF32 &&
           runs.values.width <= kMaxWidth && 4 * runs.Start(runs.Count()) > 5 * runs.Count();
  }

  // Sums up to kMaxRuns runs from `first` on into `sums`, and returns how many. It stops at `last`,
  // and at a run that is empty or longer than kMaxLength.
  int64_t Sum(const SortedGrad& runs, const Prefetcher<int32_t>& prefetcher, int64_t first,
              int64_t last);

  alignas(kLineBytes) float sums[kMaxRuns * kMaxWidth];  // a row for each run, without gaps
};

}  // namespace embag::EMBAG_ISA
