// The table's dense gradient. Usually the ids are sorted, and each touched row is then one sum in
// registers. Where the sort would cost more than the sums, each cotangent is added straight to its
// row. The choice depends only on the sizes, so the same call always gives the same bits.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "ffi/cpu/huge_pages.h"
#include "ffi/cpu/isa.h"
#include "ffi/cpu/ops/offsets.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

// On Zen 5, sorting takes about 7 ns an id. So does adding a row of kNarrowBytes to memory, or
// clearing kClearedBytesPerId of the result, which other threads do during the sort.
constexpr int64_t kNarrowBytes = 256;
constexpr int64_t kClearedBytesPerId = 256;
// With more bytes of result per id than this, the sort is too short to overlap with the clearing.
constexpr int64_t kSortFirstBytesPerId = 1024;
// SumCopies gives each copy of the gradient at least kMinIdsPerCopy ids. For wide rows it is used
// only with kMinWideCopies or more, since fewer keep the threads less busy than sorted sums do.
constexpr int64_t kMinIdsPerCopy = 2048;
constexpr int64_t kMinWideCopies = 8;
constexpr int64_t kMaxCopies = 64;
// The gap between copies. Threads that write neighbouring cache lines slow each other down.
constexpr int64_t kGapBytes = 128;
// More additions into one copy would round worse than the sorted sums, which work in pieces.
constexpr int64_t kMaxIdsPerCopy = 1 << 20;

// Turns the sorted positions into entries, in place.
template <typename Sum>
void WriteEntries(const GradientJob job, const int32_t* bag_at, const Entries entries) {
  for (int64_t entry = 0; entry < entries.size; ++entry) {
    const int64_t position = entries.bag_ids[entry];
    WriteEntry<Sum>(job, position, bag_at[position], entries, entry);
  }
}

// Sorts the ids, and returns the PoolJob that sums each touched row of the gradient.
PoolJob TransposedJob(const GradientJob& job, void* scratch, Threads& threads) {
  auto [runs, bag_at, spare] = SortBags(job.bags, scratch, threads);
  runs.values = job.cotangent;
  runs.argmax = job.argmax;
  if (job.argmax) runs.entries.position_in_bag = static_cast<int32_t*>(spare);
  if (job.weights || job.divisors) runs.entries.weights = spare;
  const bool wide = job.accumulation_type == Float::kF64;
  (wide ? WriteEntries<double> : WriteEntries<float>)(job, bag_at, runs.entries);
  PoolJob sums = SumsOfRuns(runs);
  sums.out = job.out;
  sums.out_rows = runs.rows;
  sums.accumulation_type = job.accumulation_type;
  return sums;
}

// Clears the result, and runs `meanwhile` on one of the threads.
template <typename F>
void Clear(const DenseView& out, Threads& threads, F meanwhile) {
  const HugePages pages(out.data, out.Bytes());
  ParallelFor(threads, out.Bytes(), 1 + pages.Count(),
              [&](int64_t task) { task == 0 ? meanwhile() : pages.Clear(task - 1); });
}

// Does the part of a transposed job that writes rows [first, last).
void SumRows(PoolJob job, int64_t first, int64_t last, Threads& threads) {
  const uint32_t *rows = job.out_rows, *end = rows + job.bags.num_bags;
  job.out_rows = std::lower_bound(rows, end, first);
  job.bags.offsets += job.out_rows - rows;
  job.bags.num_bags = std::lower_bound(job.out_rows, end, last) - job.out_rows;
  PoolSumUnchecked(job, threads);
}

// Writes each page's sums just after clearing it, while it is still in the cache.
void ClearAndSum(const PoolJob& sums, Threads& threads) {
  const HugePages pages(sums.out.data, sums.out.Bytes());
  const int64_t size = sums.out.RowBytes();
  const auto row_at = [&](int64_t page) { return pages.FirstByte(page) / size; };
  const auto row_after = [&](int64_t page) { return (pages.FirstByte(page) + size - 1) / size; };
  ParallelFor(threads, sums.out.Bytes(), pages.Count(), [&](int64_t page) {
    pages.Clear(page);
    SumRows(sums, row_after(page), row_at(page + 1), threads);
  });
  // Sum the rows that straddle two pages. One that spans several is summed at its first boundary.
  for (int64_t page = 1; page < pages.Count(); ++page) {
    if (row_after(page - 1) <= row_at(page)) SumRows(sums, row_at(page), row_after(page), threads);
  }
}

// Adds each share of the ids into a separate copy of the gradient, and then sums the copies in
// order. Each row of `copies` is one flattened copy.
void SumCopies(const GradientJob& job, const DenseView& copies, Threads& threads) {
  ScatterKernel* scatter = ActiveKernels().scatter;
  const int64_t ids = job.bags.End();
  const int64_t bytes = ids * (job.cotangent.RowBytes() + kOverheadBytes);
  ParallelFor(threads, bytes, copies.rows, [&](int64_t copy) {
    GradientJob share = job;
    share.out = {copies.Row(copy), copies.type, job.out.rows, job.out.width};
    std::memset(share.out.data, 0, share.out.Bytes());
    const int64_t begin = ids * copy / copies.rows, end = ids * (copy + 1) / copies.rows;
    scatter(share, BagAt(job.bags, begin), begin, end);
  });

  int32_t order[kMaxCopies];
  std::iota(order, order + copies.rows, 0);
  PoolJob sum;
  sum.bags.ids = order;
  sum.bags.num_bags = 1;
  sum.bags.num_ids = sum.bags.bag_size = sum.bags.num_rows = copies.rows;
  sum.table = copies;
  sum.accumulation_type = copies.type;
  sum.out = {job.out.data, job.out.type, 1, copies.width};
  PoolSum(sum, threads);
}

// Returns false, having done nothing, if sorting is the better way.
bool AddWithoutSorting(const GradientJob& job, void* scratch, Threads& threads) {
  const int64_t ids = job.bags.End();
  if (job.argmax || ids == 0) return false;
  const bool narrow = job.out.width * SizeOf(job.accumulation_type) <= kNarrowBytes;
  const bool in_place = job.out.type == job.accumulation_type;

  DenseView copies{scratch, job.accumulation_type, 0, job.out.rows * job.out.width};
  const int64_t copy_bytes = (copies.RowBytes() / kGapBytes + 2) * kGapBytes;
  copies.stride = copy_bytes / SizeOf(copies.type);
  copies.rows = std::min({ids * kScratchBytesPerId / copy_bytes,
                          std::max<int64_t>(ids / kMinIdsPerCopy, 1), kMaxCopies});
  const int64_t needed = !narrow ? kMinWideCopies : in_place ? 2 : 1;
  if (copies.rows >= needed && ids <= copies.rows * kMaxIdsPerCopy) {
    SumCopies(job, copies, threads);
    return true;
  }
  if (!narrow || !in_place || ids > kMaxIdsPerCopy || job.out.Bytes() > ids * kClearedBytesPerId) {
    return false;
  }
  Clear(job.out, threads, [] {});
  ActiveKernels().scatter(job, 0, 0, ids);
  return true;
}

}  // namespace

void TableGradient(GradientJob job, void* scratch, Threads& threads) {
  if (job.out.Bytes() == 0) return;
  job.bags = ValidOrEmpty(job.bags);
  if (AddWithoutSorting(job, scratch, threads)) return;
  if (job.out.Bytes() > job.bags.End() * kSortFirstBytesPerId) {
    return ClearAndSum(TransposedJob(job, scratch, threads), threads);
  }
  PoolJob sums;
  Clear(job.out, threads, [&] { sums = TransposedJob(job, scratch, threads); });
  PoolSum(sums, threads);
}

}  // namespace embag
