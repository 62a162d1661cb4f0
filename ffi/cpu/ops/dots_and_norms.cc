// Operations that turn each id's row into one number.
#include <cstring>

#include "ffi/cpu/isa.h"
#include "ffi/cpu/ops/offsets.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

// Calls fill(begin, end) on equal shares of the positions in use, and clears the rest.
template <typename Job, typename Fill>
void FillPerId(const Job& job, Threads& threads, Fill fill) {
  if (job.bags.num_ids == 0) return;
  const int64_t used = job.table.width == 0 ? 0 : ValidOrEmpty(job.bags).End();
  std::memset(job.out.Row(used), 0, (job.out.rows - used) * job.out.RowBytes());
  if (used == 0) return;
  const int64_t bytes = used * BytesPerRead(job.table);
  const int64_t tasks = TaskCount(threads, bytes);
  ParallelFor(threads, bytes, tasks,
              [&](int64_t task) { fill(used * task / tasks, used * (task + 1) / tasks); });
}

}  // namespace

void RowDot(const RowDotJob& job, Threads& threads) {
  RowDotKernel* kernel = ActiveKernels().row_dot;
  FillPerId(job, threads,
            [&](int64_t begin, int64_t end) { kernel(job, BagAt(job.bags, begin), begin, end); });
}

void IdNorms(const NormJob& job, Threads& threads) {
  NormKernel* kernel = ActiveKernels().norms;
  FillPerId(job, threads, [&](int64_t begin, int64_t end) { kernel(job, begin, end); });
}

}  // namespace embag
