// The operations on row-sparse gradients. jax_embag/_formats/gradients.py has their Python forms.
#pragma once

#include <cstdint>

#include "ffi/common/jobs.h"

namespace embag {

// Entry i stands for weights[i] * values[bag_ids[i]], or for zeros if its bag lies outside the
// values. For max, it adds only the columns in which argmax[bag_ids[i]] equals position_in_bag[i].
struct Entries {
  int64_t size = 0;
  int32_t* bag_ids = nullptr;
  void* weights = nullptr;             // or null for ones
  int32_t* position_in_bag = nullptr;  // or null
};

// Entries sorted by the row that they add to, with a run for each row. Run i adds its entries' sum,
// times the scale and run_scales[i], to row rows[i]. The rows rise, so no two runs share one. No
// value here is trusted as an address.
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

// Writes a gradient's entry for the id at `position`, with its bag's divisor folded into
// its weight. With a zero divisor it gets no bag, and adds nothing even to an infinite cotangent.
template <typename Sum>
EMBAG_INLINE void WriteEntry(const GradientJob& job, int64_t position, int64_t bag,
                             const Entries& out, int64_t entry) {
  const Sum divisor = job.divisors ? static_cast<const Sum*>(job.divisors)[bag] : 1;
  const Sum weight = job.weights ? static_cast<const Sum*>(job.weights)[position] : 1;
  out.bag_ids[entry] = divisor == 0 ? -1 : bag;
  if (out.weights) static_cast<Sum*>(out.weights)[entry] = divisor == 0 ? 0 : weight / divisor;
  if (out.position_in_bag) out.position_in_bag[entry] = position - job.bags.Begin(bag);
}

// Lists an entry for each id. One that is not valid gets the key 0. Past the closing offset it also
// gets no bag, and zeros for the rest.
struct EntriesJob {
  GradientJob gradient;  // only the bags, the weights, the divisors and their type
  uint32_t* keys = nullptr;
  Entries out;
};

// Groups entries into runs, in their order. Unused runs get the row num_rows and no entries.
struct SortJob {
  const uint32_t* keys = nullptr;  // each entry's row plus one; 0 for an entry that is dropped
  Entries entries;
  Float weight_type = Float::kF32;
  int64_t num_rows = 0;
  SortedGrad out;  // without values, argmax and scales
};

// Sums each touched row's entries, for a table so short that all its rows can be stored.
struct CoalesceJob {
  const uint32_t* keys = nullptr;  // as in a SortJob
  Entries entries;                 // without positions
  DenseView values;
  SortedGrad out;  // without offsets, and with as many runs as the table has rows
};

enum class Action : uint8_t {
  kNorms,    // out[run] = the 2-norm of its sum, unscaled
  kSums,     // out[run] = its scaled sum
  kAdd,      // tables[0][row] += the scaled sum + constants[0] * tables[0][row]
  kAdagrad,  // out[run] = the step of a rule that moves its state in `tables`
  kAdam,
};

struct RunJob {
  Action action = Action::kNorms;
  SortedGrad runs;
  DenseView out;  // zeros for unused runs
  DenseView tables[2];
  const void* constants = nullptr;    // of the values' type; optional for kAdd
  const uint32_t* seed = nullptr;     // if given, kAdd rounds to 16-bit types stochastically
  const void* value_norms = nullptr;  // if given, kNorms need not read the row of a single entry
};

// Row-wise Adagrad, from the norms of the runs' sums. It adds each run's mean square to its row's
// total, and replaces its norm with the factor that its sum is scaled by. An unused run gets zero.
struct RowwiseJob {
  SortedGrad runs;  // only the count, the rows and the scale
  void* norms = nullptr;
  int64_t width = 0;
  const void* eps = nullptr;
  DenseView totals;
};

}  // namespace embag
