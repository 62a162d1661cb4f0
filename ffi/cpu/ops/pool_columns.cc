// Pools several batches of bags straight into their columns of one matrix.
#include "ffi/cpu/huge_pages.h"
#include "ffi/cpu/ops/feature_rows.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

int64_t BytesOf(const PoolJob& job) {
  return (job.bags.num_ids + job.bags.num_bags) * BytesPerRead(job.table);
}

void PoolPart(PoolJob job, const Columns& columns, Threads& threads) {
  const TableVisit visit(job.table);
  const FeatureRows rows(job.out, columns);
  job.out = rows.view;
  job.out_rows = rows.of_bag.get();
  PoolSum(job, threads);
}

}  // namespace

void PoolColumns(const PoolColumnsJob& job, Threads& threads) {
  if (job.parts.empty()) return;
  const DenseView& joined = job.parts[0].pool.out;
  AdviseHugePages(joined.data, joined.Bytes());
  int64_t bytes = 0;
  for (const auto& part : job.parts) bytes += BytesOf(part.pool);
  ParallelFor(threads, bytes, job.parts.size(),
              [&](int64_t i) { PoolPart(job.parts[i].pool, job.parts[i].columns, threads); });
}

}  // namespace embag
