// One struct per operation on bags, holding its checked operands.
#pragma once

#include <cstdint>
#include <vector>

#include "ffi/common/types.h"

namespace embag {

// out[bag] = the sum or maximum of weights[i] * table[ids[i]] over the bag, over divisors[bag].
struct PoolJob {
  Bags bags;
  Matrix table;
  Matrix out;
  Float sum_type = Float::kF32;    // kF32 or kF64; also the type of weights and divisors
  const void* weights = nullptr;   // one per id, or null for ones
  const void* divisors = nullptr;  // one per bag, or null; a zero divisor gives zeros
  bool poison = false;             // whether a bad id turns its bag into NaN

  // Written by max if not null: for each element of out, the rank in its bag of the id that
  // supplied it, or -1 for an empty bag.
  int32_t* winners = nullptr;

  // The table's gradient is a sum over the transposed bags, which needs three more things.
  const uint32_t* out_rows = nullptr;  // the row of out that each bag writes
  // For max: id i adds only the elements where gate[ids[i]] equals ranks[i].
  const int32_t* gate = nullptr;
  const int32_t* ranks = nullptr;

  EMBAG_INLINE bool OnlyCopies() const {
    return !bags.offsets && bags.bag_size == 1 && !weights && !divisors && table.type == out.type;
  }
};

// out[row] = the sum of weights[i] * cotangent[bag] / divisors[bag] over the ids that name row.
// With winners, each element of the cotangent goes to the id that won it instead.
struct GradientJob {
  Bags bags;
  Matrix cotangent;
  Matrix out;
  Float sum_type = Float::kF32;
  const void* weights = nullptr;
  const void* divisors = nullptr;
  const int32_t* winners = nullptr;
};

// One id for each sample and table. `joined` has a row per sample, with the tables' rows side by
// side: it is the result of a lookup, and the cotangent when the tables are the gradients.
struct MultiJob {
  const void* ids = nullptr;  // [samples, tables]
  bool wide_ids = false;
  std::vector<Matrix> tables;
  Matrix joined;
  bool poison = false;
};

// table[ids[i]] = rows[i], in place, for the ids inside the table. Equal ids bring equal rows.
struct PutJob {
  Bags bags;
  Matrix table;
  Matrix rows;
};

// out[i] = <table[ids[i]], cotangent[bag]> / divisors[bag], or zero if the id does not count.
struct RowDotJob {
  Bags bags;
  Matrix table;
  Matrix cotangent;  // of out's type
  Matrix out;        // one column of kF32 or kF64
  const void* divisors = nullptr;
};

// out[i] = the p-norm of table[ids[i]], or zero if the id does not count.
struct NormJob {
  Bags bags;
  Matrix table;
  Matrix out;  // one column of kF32 or kF64
  double p = 2;
};

// For each bag, how many of its ids count; for each id, how many that count name its row; or for
// each position, how many bags end at or before it.
struct CountJob {
  Bags bags;
  int32_t* out = nullptr;
};

}  // namespace embag
