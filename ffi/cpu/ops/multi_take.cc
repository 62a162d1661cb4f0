// Lookups of one id in each of several tables, and their gradients. Each table becomes an ordinary
// job on a view of its columns of the joined matrix, so no rows are sliced or concatenated.
#include <algorithm>
#include <numeric>
#include <vector>

#include "ffi/cpu/huge_pages.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

// This many samples are looked up in all the tables before the next, so joined rows stay cached.
constexpr int64_t kBlockSamples = 256;

// Copies one table's column of ids. An id that does not fit in To becomes -1, and so is still bad.
template <typename From, typename To>
void CopyColumn(const void* ids, int64_t first, int64_t stride, int64_t count, void* to) {
  for (int64_t i = 0; i < count; ++i) {
    const From id = static_cast<const From*>(ids)[first + i * stride];
    static_cast<To*>(to)[i] = id == static_cast<To>(id) ? id : -1;
  }
}

// Returns table number `t`'s ids for `count` samples from `first` on, as bags of one id. The ids
// are copied to `storage`.
BagCSR BagsOfTable(const MultiTakeJob& job, int64_t t, int64_t first, int64_t count,
                   void* storage) {
  const int64_t num_tables = job.tables.size();
  BagCSR bags;
  bags.wide_ids = job.wide_ids && job.tables[t].rows > INT32_MAX;
  const auto copy = bags.wide_ids  ? CopyColumn<int64_t, int64_t>
                    : job.wide_ids ? CopyColumn<int64_t, int32_t>
                                   : CopyColumn<int32_t, int32_t>;
  copy(job.ids, first * num_tables + t, num_tables, count, storage);
  bags.ids = storage;
  bags.num_ids = bags.num_bags = count;
  bags.bag_size = 1;
  bags.num_rows = job.tables[t].rows;
  return bags;
}

int64_t LookupBytes(const MultiTakeJob& job) {
  return job.joined.Bytes() + job.joined.rows * job.tables.size() * kOverheadBytes;
}

}  // namespace

void MultiTake(const MultiTakeJob& job, Threads& threads) {
  AdviseHugePages(job.joined.data, job.joined.Bytes());
  const int64_t blocks = (job.joined.rows + kBlockSamples - 1) / kBlockSamples;
  ParallelFor(threads, LookupBytes(job), blocks, [&](int64_t block) {
    const int64_t first = block * kBlockSamples;
    const int64_t count = std::min(kBlockSamples, job.joined.rows - first);
    alignas(int64_t) char ids[kBlockSamples * sizeof(int64_t)];
    int64_t column = 0;
    for (size_t t = 0; t < job.tables.size(); ++t) {
      PoolJob lookup;
      lookup.bags = BagsOfTable(job, t, first, count, ids);
      lookup.table = job.tables[t];
      lookup.out = job.joined.Block(first, column, count, lookup.table.width);
      lookup.nan_on_bad_id = job.nan_on_bad_id;
      PoolSum(lookup, threads);
      column += lookup.table.width;
    }
  });
}

void MultiTakeTranspose(const MultiTakeJob& job, void* scratch, Threads& threads) {
  const int64_t num_tables = job.tables.size(), samples = job.joined.rows;
  std::vector<int64_t> columns{0};
  int64_t bytes = LookupBytes(job);
  for (const DenseView& table : job.tables) {
    columns.push_back(columns.back() + table.width);
    bytes += table.Bytes();
  }
  // The largest tables go first, so that the threads finish together.
  std::vector<int64_t> order(num_tables);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](int64_t a, int64_t b) { return job.tables[a].Bytes() > job.tables[b].Bytes(); });

  ParallelFor(threads, bytes, num_tables, [&](int64_t task) {
    const int64_t t = order[task];
    auto* table_scratch = static_cast<char*>(scratch) + t * (samples + 1) * kMultiScratchBytesPerId;
    GradientJob gradient;
    gradient.bags = BagsOfTable(job, t, 0, samples, table_scratch);
    gradient.out = job.tables[t];
    gradient.cotangent = job.joined.Block(0, columns[t], samples, gradient.out.width);
    gradient.accumulation_type = job.joined.type == Float::kF64 ? Float::kF64 : Float::kF32;
    TableGradient(gradient, table_scratch + (samples + 1) * sizeof(int64_t), threads);
  });
}

}  // namespace embag
