// The operations on row-sparse gradients. jax_embag/_backends/factors.py describes the same forms.
#pragma once

#include <cstdint>

#include "ffi/common/types.h"

namespace embag {

// Entry i stands for weights[i] * values[sources[i]]. A source outside the values stands for zeros,
// and with a gate so does each element at which gate[sources[i]] differs from tags[i].
struct Entries {
  int64_t size = 0;
  int32_t* sources = nullptr;
  void* weights = nullptr;  // or null for ones
  int32_t* tags = nullptr;  // or null
};

// Entries grouped by the row that they add to. Run i adds scales[i] times its entries' sum to row
// rows[i]. The rows rise, so no two runs share one. No value here is trusted as an address.
struct Runs {
  int64_t capacity = 0;
  int32_t* count = nullptr;  // how many of the runs are in use
  uint32_t* rows = nullptr;
  int32_t* offsets = nullptr;  // capacity + 1; null when run i's sum is values[i]
  Entries entries;
  Matrix values;  // kF32 or kF64, as are the weights and scales
  const int32_t* gate = nullptr;
  const void* scales = nullptr;
  int64_t scale_stride = 0;  // 0 when one scale serves all the runs

  // A run's first entry. Unsigned and clamped, an offset is safe whatever it holds.
  EMBAG_INLINE int64_t Start(int64_t run) const {
    const int64_t offset = offsets ? static_cast<uint32_t>(offsets[run]) : 0;
    return offset < entries.size ? offset : entries.size;
  }
};

// Groups entries into runs, in their order. Unused runs get the row num_rows and no entries.
struct SortJob {
  const uint32_t* keys = nullptr;  // each entry's row plus one; 0 for an entry that is dropped
  Entries entries;
  Float weight_type = Float::kF32;
  int64_t num_rows = 0;
  Runs out;  // without values, gate and scales
};

enum class Action : uint8_t {
  kNorms,    // out[run] = the 2-norm of its sum, unscaled
  kSums,     // out[run] = its scaled sum
  kAdd,      // tables[0][row] += the scaled sum + constants[0] * tables[0][row]
  kAdagrad,  // out[run] = the step of a rule in arithmetic.h, which moves its state in `tables`
  kAdam,
};

struct RunJob {
  Action action = Action::kNorms;
  Runs runs;
  Matrix out;  // zeros for unused runs
  Matrix tables[2];
  const void* constants = nullptr;    // of the values' type; optional for kAdd
  const uint32_t* seed = nullptr;     // if given, kAdd rounds to 16-bit types stochastically
  const void* value_norms = nullptr;  // if given, kNorms need not read the row of a single entry
};

// totals[rows[i]] += amounts[i], in place, and out[i] = that new total, or zero for an unused run.
struct AccumulateJob {
  Runs runs;  // only the count and the rows
  Matrix totals;
  const void* amounts = nullptr;
  void* out = nullptr;
};

}  // namespace embag
