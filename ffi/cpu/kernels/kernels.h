// The single-threaded kernels. They are compiled once for each instruction set, into a namespace
// named for it. Every kernel needs a width above zero, and the kernels on bags need valid offsets.
#pragma once

#include <cstdint>

#include "ffi/common/jobs.h"
#include "ffi/common/run_jobs.h"
#include "ffi/common/vocabulary_job.h"

namespace embag {

// Pools bags [first, last), skipping the ids that are not valid. Returns whether any id was bad.
using PoolKernel = bool(const PoolJob& job, int64_t first, int64_t last);
// Adds the cotangents of positions [begin, end) to job.out, which must be of the sums' type.
// `bag` must be the bag that contains position `begin`, or an earlier one.
using ScatterKernel = void(const GradientJob& job, int64_t bag, int64_t begin, int64_t end);
// These two write job.out for the ids at positions [begin, end). `bag` is as for a ScatterKernel.
using RowDotKernel = void(const RowDotJob& job, int64_t bag, int64_t begin, int64_t end);
using NormKernel = void(const NormJob& job, int64_t begin, int64_t end);

// A bag or run of more ids than this is cut into pieces of this many, whose sums are then added in
// order. So all threads can share one long bag, and its sum does not depend on their number.
inline constexpr int64_t kPieceIds = 1024;

struct RunRange {
  int64_t first;
  int64_t last;
  void* buffer;          // room for two rows of the values
  bool first_is_summed;  // whether the buffer starts with the sum of run `first`
};
// Does the job for runs [first, last), and returns `last`. If it meets a run of more than kPieceIds
// entries, it stops and returns that run. The caller then sums the run into the buffer, and calls
// again from there with first_is_summed.
using StepKernel = int64_t(const StepJob& job, RunRange range);

// Adds entries [begin, end) to their rows of `sums`, and sets the flag of each row that they touch.
using CoalesceKernel = void(const CoalesceJob& job, int64_t begin, int64_t end,
                            const DenseView& sums, uint8_t* flags);

// Writes job.rows for the keys at positions [begin, end).
using FindKernel = void(const FindJob& job, int64_t begin, int64_t end);

struct Kernels {
  PoolKernel* sum;
  PoolKernel* max;
  PoolKernel* copy;  // for bags of one id and nothing to compute
  ScatterKernel* scatter;
  RowDotKernel* row_dot;
  NormKernel* norms;
  StepKernel* step;
  CoalesceKernel* coalesce;
  FindKernel* find;
};

#define EMBAG_DECLARE_KERNELS(isa)                                                             \
  namespace isa {                                                                              \
  PoolKernel SumBags, SumWideBags, MaxBags, CopyRows;                                          \
  ScatterKernel ScatterRows;                                                                   \
  RowDotKernel RowDots;                                                                        \
  NormKernel RowNorms;                                                                         \
  CoalesceKernel CoalesceEntries;                                                              \
  FindKernel FindRows;                                                                         \
  StepKernel StepRuns;                                                                         \
  inline constexpr Kernels kKernels{SumBags,  MaxBags,  CopyRows,        ScatterRows, RowDots, \
                                    RowNorms, StepRuns, CoalesceEntries, FindRows};            \
  }

EMBAG_DECLARE_KERNELS(generic)
EMBAG_DECLARE_KERNELS(avx2)
EMBAG_DECLARE_KERNELS(avx512)
EMBAG_DECLARE_KERNELS(neon)

#undef EMBAG_DECLARE_KERNELS

}  // namespace embag
