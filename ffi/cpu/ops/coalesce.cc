// Sums a short table's gradient without sorting. The entries are cut into shares, and each share
// adds into a separate copy of the gradient. The cuts depend only on the sizes, and so do the bits.
#include <algorithm>
#include <cstring>

#include "ffi/cpu/isa.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

constexpr int64_t kMinEntriesPerCopy = 8192;
constexpr int64_t kLineBytes = 64;

// The copies of the gradient. Copy 0 is the result. The scratch holds every copy's flags, and then
// the other copies.
class Copies {
 public:
  Copies(const CoalesceJob& job, void* scratch)
      : out_(job.out.values), scratch_(static_cast<char*>(scratch)) {
    const int64_t size = job.entries.size;
    const int64_t room = size * kScratchBytesPerId / (Padded(out_.rows) + Padded(out_.Bytes()));
    count_ = std::max<int64_t>(std::min(size / kMinEntriesPerCopy, room), 1);
  }

  int64_t Count() const { return count_; }
  // A byte for each row, which is 1 if the copy's share touches it.
  uint8_t* Flags(int64_t copy) const {
    return reinterpret_cast<uint8_t*>(scratch_ + copy * Padded(out_.rows));
  }
  DenseView Sums(int64_t copy) const {
    if (copy == 0) return out_;
    char* data = scratch_ + count_ * Padded(out_.rows) + (copy - 1) * Padded(out_.Bytes());
    return {data, out_.type, out_.rows, out_.width};
  }

 private:
  static int64_t Padded(int64_t bytes) { return (bytes / kLineBytes + 1) * kLineBytes; }

  DenseView out_;
  char* scratch_;
  int64_t count_;
};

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
  const Copies copies(job, scratch);
  const DenseView& out = job.out.values;
  const int64_t size = job.entries.size, count = copies.Count();
  CoalesceKernel* kernel = ActiveKernels().coalesce;
  ParallelFor(threads, size * (out.RowBytes() + kOverheadBytes) / 2, count, [&](int64_t copy) {
    std::memset(copies.Flags(copy), 0, out.rows);
    std::memset(copies.Sums(copy).data, 0, out.Bytes());
    kernel(job, size * copy / count, size * (copy + 1) / count, copies.Sums(copy),
           copies.Flags(copy));
  });

  uint8_t* flags = copies.Flags(0);
  const auto add = out.type == Float::kF64 ? AddTo<double> : AddTo<float>;
  for (int64_t copy = 1; copy < count; ++copy) {
    add(out.data, copies.Sums(copy).data, out.rows * out.width);
    std::transform(flags, flags + out.rows, copies.Flags(copy), flags, std::bit_or<uint8_t>());
  }
  Compact(job.out, flags);
}

}  // namespace embag
