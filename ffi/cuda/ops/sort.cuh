// Groups positions by the row they name, so that each row's sum has one owner and one order.
#pragma once

#include "ffi/common/run_jobs.h"
#include "ffi/cuda/kernels/segments.cuh"

namespace embag::cuda {

// A key and a position for each entry. A key is a row, or the number of rows for a dropped entry.
struct Keys {
  int64_t size;
  int64_t num_rows;
  uint32_t* rows;
  int32_t* positions;
  const int32_t* run_numbers = nullptr;  // once sorted, each kept entry's run, counted from 1

  EMBAG_DEVICE bool Kept(int64_t entry) const { return rows[entry] < num_rows; }
};

// `row_at(position)` gives anything outside the table to drop that position.
template <typename RowAt>
Keys MakeKeys(int64_t size, int64_t num_rows, RowAt row_at, Call& call) {
  const Keys keys{size, num_rows, call.Take<uint32_t>(size), call.Take<int32_t>(size)};
  ForEach(call, size, [=] __device__(int64_t position) {
    const int64_t row = row_at(position);
    keys.rows[position] = 0 <= row && row < keys.num_rows ? row : keys.num_rows;
    keys.positions[position] = position;
  });
  return keys;
}

// Replaces each number with the sum of those up to it.
void RunningSum(int32_t* numbers, int64_t count, const Call& call);

// The keys of the valid ids.
Keys KeysOfBags(const BagCSR& bags, const Segments& segments, Call& call);

// Scratch for the count, rows and offsets of as many runs as the keys could make.
SortedGrad RoomForRuns(const Keys& keys, Call& call);

// Returns the keys in a stable order by row, and fills the count, rows and offsets of `out`. If
// there are `entries`, they are moved to those of `out` in the same order.
Keys SortIntoRuns(Keys keys, const SortedGrad& out, Call& call, const Entries& entries = {},
                  Float weight_type = Float::kF32);

}  // namespace embag::cuda
