// Turns a call's buffers into the jobs on runs, with the checks of buffers.h.
#pragma once

#include "ffi/common/frame.h"
#include "ffi/common/run_jobs.h"

namespace embag {

// Operands: keys, sources, weights, tags, and the table's height as the shape [0, rows].
// Results: count, rows, offsets, sources, weights and tags.
SortJob MakeSortJob(const Frame& f);

// Operands: count, rows, offsets, sources, weights, tags, values, gate, scales, constants, seed,
// and then the tables. Results: the tables, and then `out` unless the action is kAdd.
RunJob MakeRunJob(Action action, const Frame& f);

// Operands: count, rows, amounts, totals. Results: totals, out.
AccumulateJob MakeAccumulateJob(const Frame& f);

// Where the kernel `after` writes its 1. XLA cannot know that it ignores its operands, and so runs
// it after all of them.
float* ResultOfAfter(const Frame& f);

}  // namespace embag
