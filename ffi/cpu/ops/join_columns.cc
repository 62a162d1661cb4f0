// Joins matrices side by side, and splits them again.
#include <algorithm>
#include <cstring>

#include "ffi/cpu/huge_pages.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

// The rows that go through all the blocks together, while their joined rows stay cached.
constexpr int64_t kRowsTogether = 8;

// Up to 128 bytes, a call of memcpy takes longer than the copy.
template <int64_t kBytes>
void CopyRows(const DenseView from, const DenseView to, int64_t first, int64_t last) {
  const int64_t bytes = kBytes > 0 ? kBytes : from.RowBytes();
  for (int64_t row = first; row < last; ++row) std::memcpy(to.Row(row), from.Row(row), bytes);
}

void CopyBlock(const DenseView& from, const DenseView& to, int64_t first, int64_t last) {
  const int64_t bytes = from.RowBytes();
  if (bytes == 32) return CopyRows<32>(from, to, first, last);
  if (bytes == 64) return CopyRows<64>(from, to, first, last);
  if (bytes == 128) return CopyRows<128>(from, to, first, last);
  if (bytes > 0) CopyRows<0>(from, to, first, last);
}

}  // namespace

void MoveColumns(const ColumnsJob& job, Threads& threads) {
  const int64_t rows = job.joined.rows, bytes = 2 * job.joined.Bytes();
  if (bytes == 0) return;
  if (!job.splits) AdviseHugePages(job.joined.data, job.joined.Bytes());
  const int64_t tasks = std::min(TaskCount(threads, bytes), rows);
  ParallelFor(threads, bytes, tasks, [&](int64_t task) {
    const int64_t end = rows * (task + 1) / tasks;
    for (int64_t first = rows * task / tasks; first < end; first += kRowsTogether) {
      const int64_t last = std::min(first + kRowsTogether, end);
      for (const auto& [part, joined] : job.blocks) {
        job.splits ? CopyBlock(joined, part, first, last) : CopyBlock(part, joined, first, last);
      }
    }
  });
}

}  // namespace embag
