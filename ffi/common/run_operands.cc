#include "ffi/common/run_operands.h"

#include "ffi/common/arithmetic.h"

namespace embag {
namespace {

Float AsSumType(Buffer buffer, const char* name) {
  const Float type = FloatType(buffer, name);
  Require(SizeOf(type) >= 4, name, "be float32 or float64");
  return type;
}

Runs AsRowList(Buffer count, Buffer rows) {
  Runs runs;
  runs.capacity = Size(rows);
  Require(runs.capacity <= kMaxIds, "a gradient", "have at most 2^31 - 2 rows");
  runs.count = AsInt32(count, "the count", 1);
  runs.rows = AsUint32(rows, "the rows", runs.capacity);
  return runs;
}

// From sources, weights and tags.
Entries AsEntries(const Buffer* buffers, Float type) {
  Entries entries;
  entries.size = Size(buffers[0]);
  Require(entries.size <= kMaxIds, "a gradient", "have at most 2^31 - 2 entries");
  if (entries.size > 0) entries.sources = AsInt32(buffers[0], "the sources", entries.size);
  entries.weights = AsFactors(buffers[1], "the weights", entries.size, type);
  if (Size(buffers[2]) > 0) entries.tags = AsInt32(buffers[2], "the tags", entries.size);
  return entries;
}

// From count, rows, offsets, sources, weights and tags.
Runs AsGroups(const Buffer* buffers, Float type) {
  Runs runs = AsRowList(buffers[0], buffers[1]);
  if (Size(buffers[2]) > 0) runs.offsets = AsInt32(buffers[2], "the offsets", runs.capacity + 1);
  runs.entries = AsEntries(buffers + 3, type);
  return runs;
}

// From those six, values, gate and scales.
Runs AsRuns(const Buffer* buffers) {
  const Buffer values = buffers[6], gate = buffers[7], scales = buffers[8];
  const Float type = AsSumType(values, "the values");
  Runs runs = AsGroups(buffers, type);
  runs.values = AsMatrix(values, "the values");
  Require(runs.values.rows <= kMaxIds, "the values", "have at most 2^31 - 2 rows");
  Require(runs.offsets || runs.values.rows == runs.capacity, "the values",
          "have a row for each run when there are no offsets");
  if (runs.entries.tags && Size(values) > 0) runs.gate = AsInt32(gate, "the gate", Size(values));
  runs.scale_stride = Size(scales) > 1;
  runs.scales = AsFactors(scales, "the scales", runs.scale_stride ? runs.capacity : 1, type);
  return runs;
}

}  // namespace

SortJob MakeSortJob(const Frame& f) {
  f.Expect(5, 6);
  const Buffers &operands = f.in, &results = f.out;
  SortJob job;
  job.weight_type = AsSumType(operands[2], "the weights");
  job.entries = AsEntries(&operands[1], job.weight_type);
  job.keys = AsUint32(operands[0], "the keys", job.entries.size);
  job.num_rows = AsHeight(operands[4]);
  job.out = AsGroups(&results[0], job.weight_type);
  const Entries &in = job.entries, &out = job.out.entries;
  Require(out.size == in.size && !out.weights == !in.weights && !out.tags == !in.tags,
          "the sorted entries", "be like the given ones");
  Require(job.out.offsets && (job.out.capacity >= in.size || job.out.capacity >= job.num_rows),
          "the runs", "have room for every row that the entries could name");
  return job;
}

RunJob MakeRunJob(Action action, const Frame& f) {
  const bool adds = action == Action::kAdd, is_adam = action == Action::kAdam;
  const size_t tables = is_adam ? 2 : adds || action == Action::kAdagrad;
  f.Expect(11 + tables, tables + !adds, {11, tables});
  const Buffers &operands = f.in, &results = f.out;
  RunJob job;
  job.action = action;
  job.runs = AsRuns(&operands[0]);
  const Matrix& values = job.runs.values;
  Require(job.runs.scales || action == Action::kNorms || job.runs.capacity == 0, "the scales",
          "be given");

  const int64_t constants = is_adam ? sizeof(AdamRule<char>) : sizeof(AdagradRule<char>);
  job.constants = AsFactors(operands[9], "the constants", constants, values.type);
  Require(job.constants || adds || tables == 0, "the constants", "be given");
  if (Size(operands[10]) > 0) job.seed = AsUint32(operands[10], "the seed", 1);

  for (size_t i = 0; i < tables; ++i) {
    const Matrix& table = job.tables[i] = AsRows(results[i], "a table");
    Require(table.rows == job.tables[0].rows && (table.rows == 0 || table.width == values.width),
            "a table", "be as high as the others and as wide as the values");
    Require(table.type == values.type ||
                (adds && values.type == Float::kF32 && SizeOf(table.type) == 2),
            "a table", "have the values' type");
  }
  if (adds) return job;
  job.out = AsRows(results[tables], "the result");
  const int64_t width = action == Action::kNorms ? 1 : values.width;
  Require(job.out.type == values.type && job.out.rows == job.runs.capacity &&
              (job.out.rows == 0 || job.out.width == width),
          "the result", "have a row for each run, of the values' type");
  return job;
}

AccumulateJob MakeAccumulateJob(const Frame& f) {
  f.Expect(4, 2, {3, 1});
  const Buffers &operands = f.in, &results = f.out;
  AccumulateJob job;
  job.runs = AsRowList(operands[0], operands[1]);
  const Float type = AsSumType(operands[3], "the totals");
  job.totals = AsRows(results[0], "the totals");
  Require(Size(operands[3]) == job.totals.rows, "the totals", "be one for each row");
  job.amounts = AsFactors(operands[2], "the amounts", job.runs.capacity, type);
  job.out = AsFactors(results[1], "the result", job.runs.capacity, type);
  Require(job.runs.capacity == 0 || (job.amounts && job.out), "the amounts and the result",
          "have an element for each run");
  return job;
}

float* ResultOfAfter(const Frame& f) {
  Require(f.out.size() == 1 && Size(f.out[0]) == 1, "the result", "be one number");
  return static_cast<float*>(AsFactors(f.out[0], "the result", 1, Float::kF32));
}

}  // namespace embag
