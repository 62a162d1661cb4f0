// Joins matrices side by side, and splits them again.
#include <algorithm>
#include <cstring>

#include "ffi/cpu/huge_pages.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

// This many rows are copied for all the blocks before the next rows, so joined rows stay cached.
constexpr int64_t kRowsTogether = 8;

// kBytes is the row's size, or 0 if only `from` knows it. A constant size inlines memcpy, whose
// call takes longer than a copy of up to 128 bytes.
template <int64_t kBytes>
void CopyRowsOf(const DenseView from, const DenseView to, int64_t first, int64_t last) {
  const int64_t bytes = kBytes > 0 ? kBytes : from.RowBytes();
  for (int64_t row = first; row < last; ++row) std::memcpy(to.Row(row), from.Row(row), bytes);
}

void CopyBlock(const DenseView& from, const DenseView& to, int64_t first, int64_t last) {
  const int64_t bytes = from.RowBytes();
  if (bytes == 32) return CopyRowsOf<32>(from, to, first, last);
  if (bytes == 64) return CopyRowsOf<64>(from, to, first, last);
  if (bytes == 128) return CopyRowsOf<128>(from, to, first, last);
  if (bytes > 0) CopyRowsOf<0>(from, to, first, last);
}

}  // namespace

void MoveColumns(const ColumnsJob& job, Threads& threads) {
  const int64_t bytes = 2 * job.joined.Bytes();
  if (bytes == 0) return;
  if (!job.splits) AdviseHugePages(job.joined.data, job.joined.Bytes());
  ParallelRanges(threads, bytes, job.joined.rows, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kRowsTogether) {
      const int64_t last = std::min(first + kRowsTogether, end);
      for (const auto& [part, joined] : job.blocks) {
        job.splits ? CopyBlock(joined, part, first, last) : CopyBlock(part, joined, first, last);
      }
    }
  });
}

}  // namespace embag
