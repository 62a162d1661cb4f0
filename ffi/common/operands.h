// Turns XLA buffers into the jobs on bags, with the checks of buffers.h.
#pragma once

#include <cstdint>

#include "ffi/common/buffers.h"
#include "ffi/common/jobs.h"

namespace embag {

// The operands and attributes that every handler starts with. The ids are [ids] with
// [bags + 1] offsets, or [bags, ids a bag] with none.
struct BagOperands {
  Buffer ids;
  Buffer offsets;
  bool has_padding;
  int64_t padding;
};

PoolJob MakeSumJob(const BagOperands& bags, Buffer table, Buffer weights, Buffer divisors,
                   Buffer out, bool poison);
PoolJob MakeMaxJob(const BagOperands& bags, Buffer table, Buffer weights, Buffer out,
                   Buffer winners, bool poison);
GradientJob MakeSumGradientJob(const BagOperands& bags, Buffer cotangent, Buffer weights,
                               Buffer divisors, Buffer out);
GradientJob MakeMaxGradientJob(const BagOperands& bags, Buffer cotangent, Buffer winners,
                               Buffer out);
MultiJob MakeMultiJob(Buffer ids, const Buffers& tables, Buffer joined, bool poison);
PutJob MakePutJob(const BagOperands& bags, Buffer table, Buffer rows, Buffer out);
RowDotJob MakeRowDotJob(const BagOperands& bags, Buffer table, Buffer cotangent, Buffer divisors,
                        Buffer out);
NormJob MakeNormJob(const BagOperands& bags, Buffer table, Buffer out, double p);
CountJob MakeIdBagJob(Buffer offsets, Buffer out);
// These two need no table, and take its height as the shape [0, rows].
CountJob MakeIdCountJob(const BagOperands& bags, Buffer height, Buffer out);
CountJob MakeBagSizeJob(const BagOperands& bags, Buffer height, Buffer out);

}  // namespace embag
