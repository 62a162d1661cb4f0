// The jobs on row-sparse gradients. jax_embag/_formats/gradients.py has the same data in Python.
#pragma once

#include <cstdint>

#include "ffi/common/jobs.h"
#include "ffi/common/optimizer_rules.h"

namespace embag {

// The terms of a gradient, one for each id of the lookup. Entry i stands for weights[i] *
// values[bag_ids[i]], or for zeros if bag_ids[i] is not a row of the values. For max, it adds only
// the columns in which argmax[bag_ids[i]] equals position_in_bag[i].
struct Entries {
  int64_t size = 0;
  int32_t* bag_ids = nullptr;
  void* weights = nullptr;             // or null for ones
  int32_t* position_in_bag = nullptr;  // or null
};

// Entries sorted by the table row that they add to. The entries of one row are a run. Run i adds
// its entries' sum, times scale and run_scales[i], to row rows[i]. For the ids [4, 1, 4], rows
// starts with [1, 4] and offsets with [0, 1, 3]. No two runs share a row. The arrays may be
// corrupt, so kernels check each value before they use it as an index.
struct SortedGrad {
  int64_t capacity = 0;
  int32_t* count = nullptr;  // how many of the runs are in use
  uint32_t* rows = nullptr;
  int32_t* offsets = nullptr;  // capacity + 1; null when run i's sum is values[i]
  Entries entries;
  DenseView values;  // kF32 or kF64, as are the weights and scales
  const int32_t* argmax = nullptr;
  const void* scale = nullptr;
  const void* run_scales = nullptr;  // or null for ones

  template <typename Sum>
  EMBAG_INLINE Sum ScaleOf(int64_t run) const {
    const Sum shared = *static_cast<const Sum*>(scale);
    return run_scales ? shared * static_cast<const Sum*>(run_scales)[run] : shared;
  }

  EMBAG_INLINE int64_t Count() const {
    return *count < 0 ? 0 : *count < capacity ? *count : capacity;
  }
  // A run's first entry. The offset is clamped, so that a corrupt one stays inside the entries.
  EMBAG_INLINE int64_t Start(int64_t run) const {
    const int64_t offset = offsets ? static_cast<uint32_t>(offsets[run]) : 0;
    return offset < entries.size ? offset : entries.size;
  }
};

// Writes out's entry number `entry` for the id at `position`, dividing its weight by its bag's
// divisor. If that divisor is zero the entry gets the bag -1, so that it adds nothing even where
// the cotangent is infinite.
template <typename Sum>
EMBAG_INLINE void WriteEntry(const GradientJob& job, int64_t position, int64_t bag,
                             const Entries& out, int64_t entry) {
  const Sum divisor = job.divisors ? static_cast<const Sum*>(job.divisors)[bag] : 1;
  const Sum weight = job.weights ? static_cast<const Sum*>(job.weights)[position] : 1;
  out.bag_ids[entry] = divisor == 0 ? -1 : bag;
  if (out.weights) static_cast<Sum*>(out.weights)[entry] = divisor == 0 ? 0 : weight / divisor;
  if (out.position_in_bag) out.position_in_bag[entry] = position - job.bags.Begin(bag);
}

// Lists an entry and a key for each id. The key is the id plus one, or 0 if the id is not valid. A
// position past the closing offset gets the key 0, the bag -1, and zeros in the other arrays.
struct EntriesJob {
  GradientJob gradient;  // only the bags, the weights, the divisors and their type
  uint32_t* keys = nullptr;
  Entries out;
};

// Sorts entries into runs, stably. Unused runs get the row num_rows and no entries.
struct SortJob {
  const uint32_t* keys = nullptr;  // each entry's row plus one; 0 for an entry that is dropped
  Entries entries;
  Float weight_type = Float::kF32;
  int64_t num_rows = 0;
  SortedGrad out;  // without values, argmax and scales
};

// Sums each touched row's entries without a sort, for a table with no more rows than entries.
struct CoalesceJob {
  const uint32_t* keys = nullptr;  // as in a SortJob
  Entries entries;                 // without positions
  DenseView values;
  SortedGrad out;  // without offsets, and with as many runs as the table has rows
};

// Sums each run and makes an update of it, in one pass:
//
//   update = rate * the rule's step for the run's scaled sum + decay * table[row]
//
// The states change in place. A run whose row lies outside the table changes nothing, and its
// update is zero. Every float but the table's has the type of the runs' values.
struct StepJob {
  SortedGrad runs;
  int64_t num_rows = kMaxRows;  // of the states and the table
  int rule = 0;                 // a number from optimizer_rules.h; 0 is the identity
  const void* constants = nullptr;
  DenseView states[kMaxStates];
  DenseView row_state;
  // One for each run, or null. They replace the sums' own where a device has only some columns.
  const void* mean_squares = nullptr;
  const void* rate = nullptr;   // or null for 1
  const void* decay = nullptr;  // or null for 0
  DenseView table;              // needed only to be added to, for a decay, or by the rule

  // What to do with the results. Unused runs get zeros.
  bool adds = false;               // table[row] += update, in place and rounded once
  const uint32_t* seed = nullptr;  // if given, that addition rounds to 16 bits stochastically
  DenseView updates;               // a row for each run, or empty
  void* norms = nullptr;           // the 2-norm of each run's unscaled sum; only for the identity
};

// A step on entries that are not sorted, which gives neither updates nor norms. Only the CPU has
// it.
struct EntriesStepJob {
  const uint32_t* keys = nullptr;  // as in a SortJob
  StepJob
      step;  // Of its runs, only the entries, without positions, the values and the scale are set.
  Columns columns;  // where each bag's row lies in the values
};

}  // namespace embag
