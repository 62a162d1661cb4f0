// Sums a gradient without sorting it. Each entry, in turn, is added to its row of a dense array.
#include "ffi/cpu/kernels/column_loops.h"
#include "ffi/cpu/kernels/kernels.h"
#include "ffi/cpu/kernels/prefetch.h"
#include "ffi/cpu/kernels/weights.h"

namespace embag::EMBAG_ISA {
namespace {

template <typename Sum, typename Width>
void AddEntries(const CoalesceJob job, Width width, int64_t begin, int64_t end, Sum* sums,
                int64_t height, uint8_t* flags) {
  const auto* values = static_cast<const Sum*>(job.values.data);
  const Weights<Sum> weights(job.entries.weights);
  const Prefetcher<int32_t> prefetcher(job.entries.bag_ids, job.values, begin, end,
                                       job.values.RowBytes());
  for (int64_t entry = begin; entry < end; ++entry) {
    prefetcher.Fetch(entry, 0);
    const uint32_t row = job.keys[entry] - 1, bag = job.entries.bag_ids[entry];
    if (row >= height) continue;  // A key is its row plus one, so a key of 0 wraps.
    flags[row] = 1;
    if (bag >= job.values.rows) continue;  // An entry of bag -1 touches its row, and adds nothing.
    const Sum* from = values + bag * job.values.stride;
    Sum* to = sums + row * int64_t{width};
    const Sum weight = weights[entry];
    ForColumns<kFullLanes<Sum>>(width, [&](auto lanes, int64_t at) EMBAG_INLINE_LAMBDA {
      StoreBytes(Load<Sum, lanes>(to + at) + weight * Load<Sum, lanes>(from + at), to + at);
    });
  }
}

}  // namespace

void CoalesceEntries(const CoalesceJob& job, int64_t begin, int64_t end, const DenseView& sums,
                     uint8_t* flags) {
  if (sums.type == Float::kF64) {
    return AddEntries(job, sums.width, begin, end, static_cast<double*>(sums.data), sums.rows,
                      flags);
  }
  WithWidth<float>(sums.width, [&](auto width) {
    AddEntries(job, width, begin, end, static_cast<float*>(sums.data), sums.rows, flags);
  });
}

}  // namespace embag::EMBAG_ISA
