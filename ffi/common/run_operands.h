// Turns XLA buffers into the jobs on runs, with the checks of buffers.h.
#pragma once

#include "ffi/common/buffers.h"
#include "ffi/common/run_jobs.h"

namespace embag {

// Operands: keys, sources, weights, tags, and the table's height as the shape [0, rows].
// Results: count, rows, offsets, sources, weights and tags.
SortJob MakeSortJob(const Buffers& operands, const Buffers& results);

// Operands: count, rows, offsets, sources, weights, tags, values, gate, scales, constants, seed,
// and then the tables. Results: the tables, and then `out` unless the action is kAdd.
RunJob MakeRunJob(Action action, const Buffers& operands, const Buffers& results);

// Operands: count, rows, amounts, totals. Results: totals, out.
AccumulateJob MakeAccumulateJob(const Buffers& operands, const Buffers& results);

}  // namespace embag
