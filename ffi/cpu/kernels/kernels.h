// The single-threaded kernels. Each instruction set has its own copy, in its own namespace.
// All of them need valid offsets and a width above zero.
#pragma once

#include <cstdint>

#include "ffi/common/jobs.h"

namespace embag {

// Pools bags [first, last), passing over ids that do not count. Returns whether one was bad.
using PoolKernel = bool(const PoolJob& job, int64_t first, int64_t last);
// Adds the cotangents of positions [begin, end) to job.out, which must be of the sums' type.
// `bag` holds `begin` or comes before the one that does.
using ScatterKernel = void(const GradientJob& job, int64_t bag, int64_t begin, int64_t end);
// These two fill positions [begin, end).
using RowDotKernel = void(const RowDotJob& job, int64_t bag, int64_t begin, int64_t end);
using NormKernel = void(const NormJob& job, int64_t begin, int64_t end);

struct Kernels {
  PoolKernel* sum;
  PoolKernel* max;
  PoolKernel* copy;  // for bags of one id and nothing to compute
  ScatterKernel* scatter;
  RowDotKernel* row_dot;
  NormKernel* norms;
};

#define EMBAG_DECLARE_KERNELS(isa)                                                               \
  namespace isa {                                                                                \
  PoolKernel SumBags, MaxBags, CopyRows;                                                         \
  ScatterKernel ScatterRows;                                                                     \
  RowDotKernel RowDots;                                                                          \
  NormKernel RowNorms;                                                                           \
  inline constexpr Kernels kKernels{SumBags, MaxBags, CopyRows, ScatterRows, RowDots, RowNorms}; \
  }

EMBAG_DECLARE_KERNELS(generic)
EMBAG_DECLARE_KERNELS(avx2)
EMBAG_DECLARE_KERNELS(avx512)
EMBAG_DECLARE_KERNELS(neon)

#undef EMBAG_DECLARE_KERNELS

}  // namespace embag
