// CUDA's operations, which queue kernels on the call's stream. Each job's definition says what its
// operation computes. If the offsets are bad, no id counts as valid, and pooled results are NaN.
#pragma once

#include <string>

#include "ffi/common/feature_job.h"
#include "ffi/common/id_check.h"
#include "ffi/common/jobs.h"
#include "ffi/common/run_jobs.h"
#include "ffi/cuda/call.h"

namespace embag::cuda {

void PoolSum(const PoolJob& job, Call& call);
void PoolMax(const PoolJob& job, Call& call);
void TableGradient(const GradientJob& job, Call& call);
void MultiTake(const MultiTakeJob& job, Call& call);
void MultiTakeTranspose(const MultiTakeJob& job, Call& call);
// PoolSum for bags of one id each, with no weight, divisor or change of type.
void CopyRows(const PoolJob& job, Call& call);
void PutRows(const PutJob& job, Call& call);
void JoinFeatures(const FeatureJob& job, Call& call);
void RowDot(const RowDotJob& job, Call& call);
void IdNorms(const NormJob& job, Call& call);
void IdCounts(const CountJob& job, Call& call);
void BagSizes(const CountJob& job, Call& call);
void CheckIds(const CheckJob& job, Call& call);

void ListEntries(const EntriesJob& job, Call& call);
void SortEntries(const SortJob& job, Call& call);
void StepRuns(const StepJob& job, Call& call);
// All that read_barrier does. XLA runs it after its operands, which it never reads.
void WriteOne(float* to, Call& call);

// Returns why the GPU with this CUDA ordinal cannot run the kernels, or "" if it can. It opens the
// GPU's primary context, so call it only for a GPU that XLA already uses.
std::string ProbeDevice(int device);

}  // namespace embag::cuda
