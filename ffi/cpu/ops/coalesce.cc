// Sums a short table's gradient without sorting. The entries are cut into shares, and each share
// adds into a separate copy of the gradient. The cuts depend only on the sizes, and so do the bits.
#include <algorithm>
#include <cstring>

#include "ffi/cpu/isa.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

constexpr int64_t kMinEntriesPerCopy = 8192;

int64_t Padded(int64_t bytes) { return (bytes / kLineBytes + 1) * kLineBytes; }

template <typename T>
void AddTo(void* total, const void* part, int64_t count) {
  auto* __restrict to = static_cast<T*>(total);
  for (int64_t i = 0; i < count; ++i) to[i] += static_cast<const T*>(part)[i];
}

// Moves the sums of the touched rows to the front.
void Compact(const SortedGrad out, const uint8_t* flags) {
  const DenseView& sums = out.values;
  int64_t count = 0;
  for (int64_t row = 0; row < sums.rows; ++row) {
    out.rows[count] = row;
    count += flags[row];
  }
  for (int64_t run = 0; run < count; ++run) {
    if (out.rows[run] != run) std::memcpy(sums.Row(run), sums.Row(out.rows[run]), sums.RowBytes());
  }
  *out.count = count;
  std::fill(out.rows + count, out.rows + sums.rows, sums.rows);
  std::fill(sums.Row(count), sums.Row(sums.rows), 0);
}

}  // namespace

void Coalesce(const CoalesceJob& job, void* scratch, Threads& threads) {
  const DenseView& out = job.out.values;
  const int64_t size = job.entries.size, stride = Padded(out.rows) + Padded(out.Bytes());
  const int64_t room = size * kScratchBytesPerId / stride;
  const int64_t count = std::max<int64_t>(std::min(size / kMinEntriesPerCopy, room), 1);
  // A copy is a byte for each row, which is 1 if its share touches the row, and then its sums.
  // Copy 0 sums into the result.
  const auto flags_of = [&](int64_t i) { return static_cast<uint8_t*>(scratch) + i * stride; };
  const auto sums_of = [&](int64_t i) -> DenseView {
    return {i == 0 ? out.data : flags_of(i) + Padded(out.rows), out.type, out.rows, out.width};
  };
  CoalesceKernel* kernel = ActiveKernels().coalesce;
  ParallelFor(threads, size * (out.RowBytes() + kOverheadBytes) / 2, count, [&](int64_t copy) {
    std::memset(flags_of(copy), 0, out.rows);
    std::memset(sums_of(copy).data, 0, out.Bytes());
    kernel(job, size * copy / count, size * (copy + 1) / count, sums_of(copy), flags_of(copy));
  });

  uint8_t* flags = flags_of(0);
  const auto add = out.type == Float::kF64 ? AddTo<double> : AddTo<float>;
  for (int64_t copy = 1; copy < count; ++copy) {
    add(out.data, sums_of(copy).data, out.rows * out.width);
    std::transform(flags, flags + out.rows, flags_of(copy), flags, std::bit_or<uint8_t>());
  }
  Compact(job.out, flags);
}

}  // namespace embag
