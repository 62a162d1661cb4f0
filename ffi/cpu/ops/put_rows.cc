// Writes rows in place. Each task owns a range of the table, and goes through all the ids in order,
// so the last of several equal ids wins.
#include <algorithm>
#include <cstring>

#include "ffi/cpu/ops/ops.h"

namespace embag {

void PutRows(const PutJob& job, Threads& threads) {
  if (job.table.width == 0) return;
  const int64_t bytes = job.bags.num_ids * BytesPerRead(job.table), height = job.table.rows;
  const int64_t tasks = std::clamp<int64_t>(threads.Count(), 1, TaskCount(threads, bytes));
  ParallelFor(threads, bytes, tasks, [job, height, tasks](int64_t task) {
    const int64_t first = height * task / tasks, last = height * (task + 1) / tasks;
    for (int64_t position = 0; position < job.bags.num_ids; ++position) {
      const int64_t id = job.bags.Id(position);
      if (id < first || id >= last || !job.bags.IsValid(id)) continue;
      std::memcpy(job.table.Row(id), job.rows.Row(position), job.table.RowBytes());
    }
  });
}

}  // namespace embag
