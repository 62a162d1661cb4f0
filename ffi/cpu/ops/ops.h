// Whole operations: they check the offsets, split the work and run the kernels on the threads.
// No result depends on the number of threads. With bad offsets no id counts, and pooled results
// are NaN.
#pragma once

#include <cstdint>

#include "ffi/common/jobs.h"
#include "ffi/cpu/parallel.h"

namespace embag {

// An operation that takes scratch needs this many bytes, aligned to 8, for each id and one more.
inline constexpr int64_t kScratchBytesPerId = 32;

void PoolSum(const PoolJob& job, Threads& threads);
void PoolMax(const PoolJob& job, Threads& threads);
void TableGradient(const GradientJob& job, void* scratch, Threads& threads);
void RowDot(const RowDotJob& job, Threads& threads);
void IdNorms(const NormJob& job, Threads& threads);
void IdCounts(const CountJob& job, void* scratch);
void BagSizes(const CountJob& job);

}  // namespace embag
