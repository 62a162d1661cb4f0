// The table's dense gradient: zeros, then a sum of cotangent rows for each row that is named.
#include <algorithm>
#include <cstring>

#include "ffi/cpu/memory.h"
#include "ffi/cpu/ops/offsets.h"
#include "ffi/cpu/ops/ops.h"
#include "ffi/cpu/ops/transpose.h"

namespace embag {
namespace {

// Folds each entry's divisor into its weight. Entries with a zero divisor lose their bag, so that
// they add nothing even to a cotangent that is not finite.
template <typename Sum>
void GatherWeights(const GradientJob& job, const Transposed& transposed) {
  const auto* weights = static_cast<const Sum*>(job.weights);
  const auto* divisors = static_cast<const Sum*>(job.divisors);
  auto* out = static_cast<Sum*>(transposed.spare);
  for (int64_t entry = 0; entry < transposed.num_entries; ++entry) {
    out[entry] = weights ? weights[transposed.Position(entry)] : 1;
    if (!divisors) continue;
    const Sum divisor = divisors[transposed.bags[entry]];
    out[entry] /= divisor;
    if (divisor == 0) transposed.bags[entry] = -1;
  }
}

// The job whose table is the cotangent, whose ids are bags and whose bags are the table's rows.
PoolJob TransposedJob(const GradientJob& job, void* scratch) {
  const Transposed transposed = Transpose(ValidOrEmpty(job.bags), scratch);
  PoolJob pool;
  pool.bags.ids = transposed.bags;
  pool.bags.num_ids = transposed.num_entries;
  pool.bags.offsets = transposed.offsets;
  pool.bags.num_bags = transposed.num_runs;
  pool.bags.num_rows = job.cotangent.rows;
  pool.table = job.cotangent;
  pool.out = job.out;
  pool.out_rows = transposed.rows;
  pool.sum_type = job.sum_type;
  if (job.winners) {
    auto* ranks = static_cast<int32_t*>(transposed.spare);
    for (int64_t entry = 0; entry < transposed.num_entries; ++entry) {
      ranks[entry] = transposed.Position(entry) - job.bags.Begin(transposed.bags[entry]);
    }
    pool.gate = job.winners;
    pool.ranks = ranks;
  } else if (job.weights || job.divisors) {
    (job.sum_type == Float::kF64 ? GatherWeights<double> : GatherWeights<float>)(job, transposed);
    pool.weights = transposed.spare;
  }
  return pool;
}

}  // namespace

void TableGradient(const GradientJob& job, void* scratch, Threads& threads) {
  const int64_t bytes = job.out.Bytes();
  if (bytes == 0) return;
  AdviseHugePages(job.out.data, bytes);

  // One task sorts while the others clear the result, a huge page each so that no two threads
  // wait on the same page fault.
  const int64_t lead = reinterpret_cast<uintptr_t>(job.out.data) % kHugePageBytes;
  const int64_t pages = (lead + bytes + kHugePageBytes - 1) / kHugePageBytes;
  PoolJob pool;
  ParallelFor(threads, bytes, 1 + pages, [&](int64_t task) {
    if (task == 0) {
      pool = TransposedJob(job, scratch);
      return;
    }
    const int64_t begin = std::max<int64_t>((task - 1) * kHugePageBytes - lead, 0);
    const int64_t end = std::min(task * kHugePageBytes - lead, bytes);
    std::memset(static_cast<char*>(job.out.data) + begin, 0, end - begin);
  });
  PoolSum(pool, threads);
}

}  // namespace embag
