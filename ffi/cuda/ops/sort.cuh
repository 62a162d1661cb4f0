// Groups ids or entries by their row, so that each row is summed once, in a fixed order.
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

// Makes `size` unsorted keys. row_at(position) gives a row, or one outside the table to drop it.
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

// An inclusive scan, in place: [1, 0, 2] becomes [1, 1, 3].
void RunningSum(int32_t* numbers, int64_t count, const Call& call);

// The keys of the valid ids.
Keys KeysOfBags(const BagCSR& bags, const Segments& segments, Call& call);

// Scratch for the count, rows and offsets of as many runs as the keys could make.
SortedGrad RoomForRuns(const Keys& keys, Call& call);

// Sorts the keys stably by row and returns them, and fills the count, rows and offsets of `out`. If
// `entries` are given, they are copied to out.entries in the sorted order.
Keys SortIntoRuns(Keys keys, const SortedGrad& out, Call& call, const Entries& entries = {},
                  Float weight_type = Float::kF32);

}  // namespace embag::cuda
