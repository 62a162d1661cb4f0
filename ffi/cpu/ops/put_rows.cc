#include <cstring>

#include "ffi/cpu/ops/ops.h"

namespace embag {

void PutRows(const PutJob& job, Threads&) {
  if (job.table.width == 0) return;
  for (int64_t position = 0; position < job.bags.num_ids; ++position) {
    const int64_t id = job.bags.Id(position);
    if (!job.bags.IsValid(id)) continue;
    std::memcpy(job.table.Row(id), job.rows.Row(position), job.table.RowBytes());
  }
}

}  // namespace embag
