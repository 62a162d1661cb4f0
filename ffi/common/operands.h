// Turns a call's buffers into the jobs on bags, with the checks of buffers.h.
#pragma once

#include "ffi/common/frame.h"
#include "ffi/common/jobs.h"

namespace embag {

// These calls start with [ids] and [bags + 1] offsets, or with [bags, ids a bag] and no offsets,
// and have the attributes has_padding and padding. Their other operands and results follow. A
// height is a table's, as the shape [0, rows].
PoolJob MakeSumJob(const Frame& f);              // table, weights, divisors -> sums
PoolJob MakeMaxJob(const Frame& f);              // table, weights -> maxima, winners
GradientJob MakeSumGradientJob(const Frame& f);  // cotangent, weights, divisors -> gradient
GradientJob MakeMaxGradientJob(const Frame& f);  // cotangent, winners -> gradient
PutJob MakePutJob(const Frame& f);               // table, rows -> table
RowDotJob MakeRowDotJob(const Frame& f);         // table, cotangent, divisors -> dots
NormJob MakeNormJob(const Frame& f);             // table -> norms
CountJob MakeIdCountJob(const Frame& f);         // height -> counts
CountJob MakeBagSizeJob(const Frame& f);         // height -> sizes

CountJob MakeIdBagJob(const Frame& f);          // offsets -> bag numbers
MultiJob MakeMultiJob(const Frame& f);          // ids, tables -> joined rows
MultiJob MakeMultiGradientJob(const Frame& f);  // ids, cotangent -> gradients

}  // namespace embag
