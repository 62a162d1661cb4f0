// Operations that reduce each id's row to one number: its dot with a cotangent, or its norm.
#include <cstring>

#include "ffi/cpu/isa.h"
#include "ffi/cpu/ops/offsets.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

// Calls fill(begin, end) on ranges of the positions before the closing offset, and writes zeros for
// the later positions.
template <typename Job, typename Fill>
void FillPerId(const Job& job, Threads& threads, Fill fill) {
  if (job.bags.num_ids == 0) return;
  const int64_t used = job.table.width == 0 ? 0 : ValidOrEmpty(job.bags).End();
  std::memset(job.out.Row(used), 0, (job.out.rows - used) * job.out.RowBytes());
  ParallelRanges(threads, used * BytesPerRead(job.table), used, fill);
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
