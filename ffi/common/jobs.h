// The jobs on bags and tables. A job is a struct that holds one operation's checked operands.
#pragma once

#include <cstdint>
#include <string_view>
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

  // For max, and may be null. Each element gets the position, within its bag, of the id that gave
  // that element of `out`, or -1 for an empty bag.
  int32_t* out_argmax = nullptr;

  // Only the CPU reads the fields below. It computes a gradient as a PoolJob on the transposed
  // bags: each touched row is a bag, whose ids name rows of the cotangent.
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

// A lookup of one id for each sample and table. `joined` has a row per sample, with the tables'
// rows side by side. For the transpose, `joined` is the cotangent and `tables` get the gradients.
struct MultiTakeJob {
  const void* ids = nullptr;  // [samples, tables]
  bool wide_ids = false;
  std::vector<DenseView> tables;
  DenseView joined;
  bool nan_on_bad_id = false;
};

// table[ids[i]] = rows[i], in place, for the ids inside the table. Equal ids must have equal rows.
struct PutJob {
  BagCSR bags;  // of one id each
  DenseView table;
  DenseView rows;  // With a stride of 0, one row serves every id.
};

// Where the rows of some features lie in a matrix that has all the features side by side. Bag
// s * count + f is feature f's for sample s, and its row starts at column starts[f] of row s.
struct Columns {
  const int64_t* starts = nullptr;
  int64_t count = 0;
  int64_t width = 0;  // of each feature
};

// Several pooled sums, each of which writes its own columns of one matrix.
struct PoolColumnsJob {
  struct Part {
    PoolJob pool;  // Its `out` is the whole matrix.
    Columns columns;
  };
  std::vector<Part> parts;
};

// Copies blocks of columns from some matrices, the parts, into one joined matrix, or back.
struct ColumnsJob {
  struct Block {
    DenseView part;
    DenseView joined;
  };
  std::vector<Block> blocks;
  DenseView joined;
  bool splits = false;  // whether the parts are the results
};

// Fills `out` with the tables' bytes, one table after another, and then with zeros.
struct StackJob {
  std::vector<std::string_view> tables;
  char* out = nullptr;
  int64_t out_bytes = 0;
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
  double factor = 1;  // A small factor keeps a norm finite that would overflow its type.
};

// The job of bag_sizes and id_counts, which each write an int32 vector.
struct CountJob {
  BagCSR bags;
  int32_t* out = nullptr;
};

}  // namespace embag
