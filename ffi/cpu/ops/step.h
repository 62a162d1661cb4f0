// What the steps on sorted and on unsorted entries share.
#pragma once

#include <memory>
#include <optional>

#include "ffi/common/run_jobs.h"
#include "ffi/cpu/huge_pages.h"
#include "ffi/cpu/kernels/kernels.h"
#include "ffi/cpu/parallel.h"

namespace embag {

// StepRuns for a part of a step. It leaves the StepVisits to the caller.
void StepSomeRuns(const StepJob& job, Threads& threads);

// A TableVisit for each array whose scattered rows a step reads or writes.
class StepVisits {
 public:
  explicit StepVisits(const StepJob& job) : table_(job.table), row_state_(job.row_state) {
    for (int i = 0; i < kMaxStates; ++i) states_[i].emplace(job.states[i]);
  }

 private:
  TableVisit table_, row_state_;
  std::optional<TableVisit> states_[kMaxStates];
};

// Estimates of a step's work. An entry counts for a quarter of its bytes, because the values are
// mostly cached and the tables are not.
inline int64_t BytesPerEntry(const DenseView& values) {
  return (values.RowBytes() + kOverheadBytes) / 4;
}

inline int64_t BytesPerRun(const StepJob& job) {
  int64_t bytes = job.table.RowBytes() + job.updates.RowBytes() + kOverheadBytes;
  for (const DenseView& state : job.states) bytes += state.RowBytes();
  return bytes;
}

inline constexpr int64_t kAlignment = 64;

// Uninitialised memory that starts on a cache line.
class AlignedBytes {
 public:
  explicit AlignedBytes(int64_t size) : storage_(new char[size + kAlignment]) {}
  char* data() const {
    return storage_.get() + -reinterpret_cast<uintptr_t>(storage_.get()) % kAlignment;
  }

 private:
  std::unique_ptr<char[]> storage_;
};

}  // namespace embag
