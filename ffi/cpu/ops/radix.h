// The sort behind every transpose.
#pragma once

#include <cstdint>

#include "ffi/cpu/parallel.h"

namespace embag {

// A stable radix sort of keys `row << 32 | anything`, on only the bits that a row number needs.
// It may swap the two pointers, and leaves the result in `keys`.
void SortByRow(uint64_t*& keys, uint64_t*& spare, int64_t count, int64_t num_rows,
               Threads& threads);

// Writes the row and the first entry of each run of sorted keys, and returns how many runs there
// are. `offsets` needs room for one more. Calls visit(entry, the key's low half) on the way.
template <typename Visit>
int64_t FindRuns(const uint64_t* keys, int64_t count, uint32_t* rows, int32_t* offsets,
                 Visit visit) {
  // Branch-free, since run lengths are unpredictable: a slot is rewritten until a run claims it.
  int64_t runs = 0, previous = -1;
  for (int64_t entry = 0; entry < count; ++entry) {
    const int64_t row = keys[entry] >> 32;
    visit(entry, static_cast<int32_t>(keys[entry]));
    offsets[runs] = entry;
    runs += row != previous;
    rows[runs - 1] = previous = row;
  }
  offsets[runs] = count;
  return runs;
}

}  // namespace embag
