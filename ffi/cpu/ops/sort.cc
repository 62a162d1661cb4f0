// Groups a gradient's entries into runs.
#include <algorithm>

#include "ffi/cpu/ops/ops.h"
#include "ffi/cpu/ops/radix.h"

namespace embag {
namespace {

template <typename T>
void Permute(const void* from, const uint64_t* keys, int64_t count, int64_t size, void* to) {
  if (!from) return;
  auto* out = static_cast<T*>(to);
  for (int64_t i = 0; i < count; ++i) {
    out[i] = static_cast<const T*>(from)[static_cast<uint32_t>(keys[i])];
  }
  std::fill(out + count, out + size, 0);
}

}  // namespace

void SortEntries(const SortJob& job, void* scratch, Threads& threads) {
  const Entries in = job.entries;
  const Runs out = job.out;
  auto* keys = static_cast<uint64_t*>(scratch);
  auto* spare = keys + in.size + 1;
  // A key carries its source where that is all that the entry has, and otherwise its position.
  const bool bare = !in.weights && !in.tags;
  int64_t count = 0;
  for (int64_t position = 0; position < in.size; ++position) {
    const uint32_t row = job.keys[position] - 1;
    keys[count] =
        uint64_t{row} << 32 | static_cast<uint32_t>(bare ? in.sources[position] : position);
    count += row < job.num_rows;
  }
  SortByRow(keys, spare, count, job.num_rows, threads);

  const int64_t runs =
      FindRuns(keys, count, out.rows, out.offsets, [&](int64_t entry, int32_t carried) {
        out.entries.sources[entry] = bare ? carried : in.sources[carried];
      });
  *out.count = runs;
  std::fill(out.rows + runs, out.rows + out.capacity, job.num_rows);
  std::fill(out.offsets + runs, out.offsets + out.capacity + 1, count);

  std::fill(out.entries.sources + count, out.entries.sources + in.size, -1);
  Permute<int32_t>(in.tags, keys, count, in.size, out.entries.tags);
  if (job.weight_type == Float::kF64) {
    Permute<double>(in.weights, keys, count, in.size, out.entries.weights);
  } else {
    Permute<float>(in.weights, keys, count, in.size, out.entries.weights);
  }
}

}  // namespace embag
