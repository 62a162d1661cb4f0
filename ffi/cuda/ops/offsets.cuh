// The check of a batch's offsets, which every operation on bags starts with.
#pragma once

#include "ffi/common/jobs.h"
#include "ffi/cuda/kernels/segments.cuh"

namespace embag::cuda {

EMBAG_DEVICE bool IsBadOffset(const BagCSR& bags, int64_t i) {
  const int64_t offset = bags.Begin(i);
  return (i == 0 ? offset != 0 : offset < bags.Begin(i - 1)) || offset > bags.num_ids;
}

// Queues the check, and returns the bags as segments, which are Faulty if an offset is bad. It is
// defined in counts.cu.
Segments CheckedSegments(const BagCSR& bags, Call& call);

}  // namespace embag::cuda
