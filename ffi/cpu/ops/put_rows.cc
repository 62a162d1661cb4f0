// Writes rows in place. Each task owns a range of the table, and goes through all the ids in order,
// so the last of several equal ids wins.
#include <algorithm>
#include <cstring>

#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

constexpr int64_t kChunkIds = 1024, kRowsAhead = 8;

// Writes the rows that lie in [first, last). A chunk's ids are picked out first, without a branch,
// so that the rows can be prefetched however few of the ids name one.
void PutRange(const PutJob job, uint64_t first, uint64_t last) {
  const int64_t bytes = job.table.RowBytes();
  int32_t picked[kChunkIds];
  for (int64_t begin = 0; begin < job.bags.num_ids; begin += kChunkIds) {
    int64_t count = 0;
    for (int64_t i = begin, end = std::min(begin + kChunkIds, job.bags.num_ids); i < end; ++i) {
      const int64_t id = job.bags.Id(i);
      picked[count] = i;
      count += (id - first < last - first) & (id != job.bags.padding);
    }
    for (int64_t i = 0; i < count; ++i) {
      const char* later = job.table.Row(job.bags.Id(picked[std::min(i + kRowsAhead, count - 1)]));
      for (int64_t at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(later + at);
      std::memcpy(job.table.Row(job.bags.Id(picked[i])), job.rows.Row(picked[i]), bytes);
    }
  }
}

}  // namespace

void PutRows(const PutJob& job, Threads& threads) {
  if (job.table.width == 0) return;
  const int64_t bytes = job.bags.num_ids * BytesPerRead(job.table), height = job.table.rows;
  const int64_t tasks = std::clamp<int64_t>(threads.Count(), 1, TaskCount(threads, bytes));
  ParallelFor(threads, bytes, tasks, [&](int64_t task) {
    PutRange(job, height * task / tasks, height * (task + 1) / tasks);
  });
}

}  // namespace embag
