// One struct per operation on bags, holding its checked operands.
#pragma once

#include <cstdint>
#include <vector>

#include "ffi/common/types.h"

namespace embag {

// out[bag] = the sum or maximum of weights[i] * table[ids[i]] over the bag, divided by
// divisors[bag].
struct PoolJob {
  BagCSR bags;
  DenseView table;
  DenseView out;
  Float accumulation_type = Float::kF32;  // kF32 or kF64; also the type of weights and divisors
  const void* weights = nullptr;          // one per id, or null for ones
  const void* divisors = nullptr;         // one per bag, or null; a zero divisor gives zeros
  bool nan_on_bad_id = false;             // whether a bad id turns its bag into NaN

  // If it is not null, max writes here, for each element of out, the position in its bag of the id
  // that gave it, or -1 for an empty bag.
  int32_t* out_argmax = nullptr;

  // Only the CPU reads the fields below. It computes gradients as sums over the transposed bags.
  const uint32_t* out_rows = nullptr;  // the row of out that each bag writes
  // For max: id i adds only the columns in which argmax[ids[i]] equals position_in_bag[i].
  const int32_t* argmax = nullptr;
  const int32_t* position_in_bag = nullptr;

  EMBAG_INLINE bool OnlyCopies() const {
    return !bags.offsets && bags.bag_size == 1 && !weights && !divisors && table.type == out.type;
  }
};

// out[row] = the sum of weights[i] * cotangent[bag] / divisors[bag] over the ids that name row.
// For max, each element of the cotangent goes to the id at its argmax instead.
struct GradientJob {
  BagCSR bags;
  DenseView cotangent;
  DenseView out;
  Float accumulation_type = Float::kF32;
  const void* weights = nullptr;
  const void* divisors = nullptr;
  const int32_t* argmax = nullptr;
};

// One id for each sample and table. `joined` has a row per sample, with the tables' rows side by
// side: it is the result of a lookup, and the cotangent when the tables are the gradients.
struct MultiTakeJob {
  const void* ids = nullptr;  // [samples, tables]
  bool wide_ids = false;
  std::vector<DenseView> tables;
  DenseView joined;
  bool nan_on_bad_id = false;
};

// table[ids[i]] = rows[i], in place, for the ids inside the table. Equal ids bring equal rows.
struct PutJob {
  BagCSR bags;  // of one id each
  DenseView table;
  DenseView rows;  // With a stride of 0, one row serves every id.
};

// Moves blocks of columns between some matrices and one that holds them all side by side.
struct ColumnsJob {
  struct Block {
    DenseView part;
    DenseView joined;
  };
  std::vector<Block> blocks;
  DenseView joined;
  bool splits = false;  // whether the parts are the results
};

// The parts' bytes one after another, and then zeros.
struct StackJob {
  struct Bytes {
    char* data;
    int64_t size;
  };
  std::vector<Bytes> parts;
  Bytes out;
};

// out[i] = <table[ids[i]], cotangent[bag]> / divisors[bag], or zero if the id is not valid.
struct RowDotJob {
  BagCSR bags;
  DenseView table;
  DenseView cotangent;  // of out's type
  DenseView out;        // one column of kF32 or kF64
  const void* divisors = nullptr;
};

// out[i] = factor times the p-norm of table[ids[i]], or zero if the id is not valid.
struct NormJob {
  BagCSR bags;
  DenseView table;
  DenseView out;  // one column of kF32 or kF64
  double p = 2;
  double factor = 1;  // A small one keeps a norm finite that its type could not hold.
};

// The job of bag_sizes, id_counts and id_bags, which each write an int32 vector.
struct CountJob {
  BagCSR bags;
  int32_t* out = nullptr;
};

}  // namespace embag
