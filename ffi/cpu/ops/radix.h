// The sort behind every transpose.
#pragma once

#include <cstdint>

#include "ffi/cpu/parallel.h"

namespace embag {

// A stable radix sort of keys `row << 32 | anything`, on only the bits that a row number needs.
// It may swap the two pointers, and leaves the result in `keys`.
void SortByRow(uint64_t*& keys, uint64_t*& spare, int64_t count, int64_t num_rows,
               Threads& threads);

}  // namespace embag
