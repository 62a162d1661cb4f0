// Each function here checks one kernel's call and returns its job. The function's definition names
// the kernel's operands and results, in order.
#pragma once

#include "ffi/common/feature_job.h"
#include "ffi/common/frame.h"
#include "ffi/common/id_check.h"
#include "ffi/common/jobs.h"
#include "ffi/common/run_jobs.h"
#include "ffi/common/vocabulary_job.h"

namespace embag {

// These calls start with ids [N] and offsets [B + 1], or with ids [B, L] and empty offsets.
// They have the attributes has_padding, padding and offsets_checked.
PoolJob MakeSumJob(const Frame& f);
PoolJob MakeMaxJob(const Frame& f);
GradientJob MakeSumGradientJob(const Frame& f);
GradientJob MakeMaxGradientJob(const Frame& f);
RowDotJob MakeRowDotJob(const Frame& f);
NormJob MakeNormJob(const Frame& f);
CountJob MakeIdCountJob(const Frame& f);
CountJob MakeBagSizeJob(const Frame& f);
EntriesJob MakeEntriesJob(const Frame& f);

PutJob MakePutJob(const Frame& f);
MultiTakeJob MakeMultiTakeJob(const Frame& f);
MultiTakeJob MakeMultiTakeTransposeJob(const Frame& f);
FeatureJob MakeFeatureJob(const Frame& f);
PoolColumnsJob MakePoolColumnsJob(const Frame& f);
ColumnsJob MakeJoinColumnsJob(const Frame& f);
ColumnsJob MakeSplitColumnsJob(const Frame& f);
StackJob MakeStackJob(const Frame& f);

// These are in run_operands.cc.
SortJob MakeSortJob(const Frame& f);
CoalesceJob MakeCoalesceJob(const Frame& f);
StepJob MakeStepJob(const Frame& f);
EntriesStepJob MakeEntriesStepJob(const Frame& f);

// These are in vocabulary_operands.cc.
FindJob MakeFindJob(const Frame& f);
InsertJob MakeInsertJob(const Frame& f);
FindInSpansJob MakeFindInSpansJob(const Frame& f);
InsertSpansJob MakeInsertSpansJob(const Frame& f);

// This is in id_check.cc. The operands are the ids, offsets and heights of each lookup in turn, and
// then an optional vector with each lookup's shard number.
CheckJob MakeCheckJob(const Frame& f);

// Returns where read_barrier writes its 1. The kernel ignores its operands, but XLA cannot know
// that, and so runs it only after they have all been computed.
float* ResultOfReadBarrier(const Frame& f);

}  // namespace embag
