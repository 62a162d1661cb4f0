// The CPU's operations. Each takes a job, checks its offsets, splits the work into tasks and runs
// the kernels. No result depends on the number of threads. With bad offsets no id is valid, and
// pooled results are NaN.
#pragma once

#include <cstdint>

#include "ffi/common/feature_job.h"
#include "ffi/common/id_check.h"
#include "ffi/common/jobs.h"
#include "ffi/common/run_jobs.h"
#include "ffi/common/vocabulary_job.h"
#include "ffi/cpu/parallel.h"

namespace embag {

// An operation with scratch needs (ids + 1) times this many bytes, aligned to 8.
inline constexpr int64_t kScratchBytesPerId = 32;

// MultiTakeTranspose needs that for each table, and also a copy of the table's column of ids.
inline constexpr int64_t kMultiScratchBytesPerId = kScratchBytesPerId + sizeof(int64_t);

// SortEntries needs less, because it writes the runs to its results and not to scratch.
inline constexpr int64_t kSortScratchBytesPerId = 8;

// Returns the PoolJob that sums each run: its table is the values, its ids are the entries'
// bag_ids, and its bags are the runs. The caller sets `out`.
inline PoolJob SumsOfRuns(const SortedGrad& runs) {
  PoolJob job;
  job.table = runs.values;
  job.accumulation_type = runs.values.type;
  job.bags.num_rows = runs.values.rows;
  if (!runs.offsets) return job;
  job.bags.ids = runs.entries.bag_ids;
  job.bags.num_ids = runs.entries.size;
  job.bags.offsets = runs.offsets;
  job.bags.num_bags = runs.capacity;
  job.weights = runs.entries.weights;
  job.argmax = runs.argmax;
  job.position_in_bag = runs.entries.position_in_bag;
  return job;
}

// SortBags's result. All its arrays lie in the scratch.
struct SortedBags {
  SortedGrad runs;        // with rows and offsets; entries.bag_ids holds the ids' positions instead
  const int32_t* bag_at;  // the bag of each position
  void* spare;            // eight bytes for each entry, which the caller may use
};

// Groups the valid ids by the row that they name. The bags' offsets must be valid.
SortedBags SortBags(const BagCSR& bags, void* scratch, Threads& threads);

void PoolSum(const PoolJob& job, Threads& threads);
// PoolSum for offsets that are known to be in order. They need not start at 0.
void PoolSumUnchecked(const PoolJob& job, Threads& threads);
void PoolMax(const PoolJob& job, Threads& threads);
void PoolColumns(const PoolColumnsJob& job, Threads& threads);
void TableGradient(GradientJob job, void* scratch, Threads& threads);
void MultiTake(const MultiTakeJob& job, Threads& threads);
void MultiTakeTranspose(const MultiTakeJob& job, void* scratch, Threads& threads);
void PutRows(const PutJob& job, Threads& threads);
void JoinFeatures(const FeatureJob& job, Threads& threads);
void MoveColumns(const ColumnsJob& job, Threads& threads);
void StackTables(const StackJob& job, Threads& threads);
void RowDot(const RowDotJob& job, Threads& threads);
void IdNorms(const NormJob& job, Threads& threads);
void IdCounts(const CountJob& job, void* scratch, Threads& threads);
void BagSizes(const CountJob& job, Threads&);
Fault FirstFault(const std::vector<IdCheck>& checks);

void ListEntries(const EntriesJob& job, Threads& threads);
void SortEntries(const SortJob& job, void* scratch, Threads& threads);
void Coalesce(const CoalesceJob& job, void* scratch, Threads& threads);
void StepRuns(const StepJob& job, Threads& threads);
void StepEntries(const EntriesStepJob& job, Threads& threads);

void FindKeys(const FindJob& job, Threads& threads);
void InsertKeys(const InsertJob& job, Threads& threads);
void FindInSpans(const FindInSpansJob& job, Threads& threads);
void InsertSpans(const InsertSpansJob& job, Threads& threads);

}  // namespace embag
