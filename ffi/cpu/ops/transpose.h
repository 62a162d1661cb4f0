// Groups the ids by the row they name, so that each row's sum has one owner and one order.
#pragma once

#include <cstdint>

#include "ffi/common/types.h"
#include "ffi/cpu/parallel.h"

namespace embag {

// The ids that count, sorted by row and then by position. All arrays lie in the scratch buffer.
struct Transposed {
  int64_t num_entries;
  int64_t num_runs;        // the distinct rows
  const uint32_t* rows;    // for each run
  const int32_t* offsets;  // each run's first entry, and a closing one
  int32_t* bags;           // for each entry
  const uint64_t* keys;    // for each entry: row << 32 | position
  void* spare;             // eight bytes an entry, for the caller's use

  int64_t Position(int64_t entry) const { return static_cast<uint32_t>(keys[entry]); }
};

// Needs valid offsets.
Transposed Transpose(const Bags& bags, void* scratch, Threads& threads);

}  // namespace embag
