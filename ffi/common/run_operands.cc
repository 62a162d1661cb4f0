#include "ffi/common/operands.h"

namespace embag {
namespace {

Float AsAccumulationType(Buffer buffer, const char* name) {
  const Float type = FloatType(buffer, name);
  Require(SizeOf(type) >= 4, name, "be float32 or float64");
  return type;
}

DenseView AsValues(Buffer buffer) {
  AsAccumulationType(buffer, "the values");
  const DenseView values = AsDenseView(buffer, "the values");
  Require(values.rows <= kMaxIds, "the values", "have at most 2^31 - 2 rows");
  return values;
}

SortedGrad AsRowList(Buffer count, Buffer rows) {
  SortedGrad runs;
  runs.capacity = Size(rows);
  Require(runs.capacity <= kMaxIds, "a gradient", "have at most 2^31 - 2 rows");
  runs.count = AsInt32(count, "the count", 1);
  runs.rows = AsUint32(rows, "the rows", runs.capacity);
  return runs;
}

Entries AsEntries(Buffer bag_ids, Buffer weights, Buffer position_in_bag, Float type) {
  Entries entries;
  entries.size = Size(bag_ids);
  Require(entries.size <= kMaxIds, "a gradient", "have at most 2^31 - 2 entries");
  if (entries.size > 0) entries.bag_ids = AsInt32(bag_ids, "the bag ids", entries.size);
  entries.weights = AsOptionalFloats(weights, "the weights", entries.size, type);
  if (Size(position_in_bag) > 0) {
    entries.position_in_bag = AsInt32(position_in_bag, "the positions", entries.size);
  }
  return entries;
}

// The six arrays that the sort writes.
SortedGrad AsSortedEntries(const std::array<Buffer, 6>& buffers, Float type) {
  const auto [count, rows, offsets, bag_ids, weights, position_in_bag] = buffers;
  SortedGrad runs = AsRowList(count, rows);
  if (Size(offsets) > 0) runs.offsets = AsInt32(offsets, "the offsets", runs.capacity + 1);
  runs.entries = AsEntries(bag_ids, weights, position_in_bag, type);
  return runs;
}

// The ten arrays that every kernel on runs starts with.
SortedGrad AsSortedGrad(const Frame& f) {
  const auto [count, rows, offsets, bag_ids, weights, position_in_bag, values_buffer, argmax, scale,
              run_scales] = f.Operands<10>();
  const DenseView values = AsValues(values_buffer);
  SortedGrad runs =
      AsSortedEntries({count, rows, offsets, bag_ids, weights, position_in_bag}, values.type);
  runs.values = values;
  Require(runs.offsets || values.rows == runs.capacity, "the values",
          "have a row for each run when there are no offsets");
  if (runs.entries.position_in_bag && Size(values_buffer) > 0) {
    runs.argmax = AsInt32(argmax, "the argmax", Size(values_buffer));
  }
  runs.scale = AsOptionalFloats(scale, "the scale", 1, values.type);
  runs.run_scales = AsOptionalFloats(run_scales, "the runs' scales", runs.capacity, values.type);
  return runs;
}

}  // namespace

SortJob MakeSortJob(const Frame& f) {
  f.Check(5, 6);
  const auto [keys, bag_ids, weights, position_in_bag, height] = f.Operands<5>();
  SortJob job;
  job.weight_type = AsAccumulationType(weights, "the weights");
  job.entries = AsEntries(bag_ids, weights, position_in_bag, job.weight_type);
  job.keys = AsUint32(keys, "the keys", job.entries.size);
  job.num_rows = AsHeight(height);
  job.out = AsSortedEntries(f.Results<6>(), job.weight_type);
  const Entries &in = job.entries, &out = job.out.entries;
  Require(out.size == in.size && !out.weights == !in.weights &&
              !out.position_in_bag == !in.position_in_bag,
          "the sorted entries", "be like the given ones");
  Require(job.out.offsets && (job.out.capacity >= in.size || job.out.capacity >= job.num_rows),
          "the runs", "have room for every row that the entries could name");
  return job;
}

CoalesceJob MakeCoalesceJob(const Frame& f) {
  const auto [keys, bag_ids, weights, no_positions, values, count, rows, sums] = f.Expect<5, 3>();
  CoalesceJob job;
  job.values = AsValues(values);
  const Float type = job.values.type;
  Require(Size(no_positions) == 0, "the positions", "be absent");
  job.entries = AsEntries(bag_ids, weights, no_positions, type);
  job.keys = AsUint32(keys, "the keys", job.entries.size);
  job.out = AsRowList(count, rows);
  const DenseView& out = job.out.values = AsDenseView(sums, "the sums");
  Require(out.type == type && out.rows == job.out.capacity && out.width == job.values.width,
          "the sums", "have a row for each run, like those of the values");
  Require(out.rows <= job.entries.size && out.Bytes() > 0, "the sums",
          "not be empty, nor have more rows than there are entries");
  return job;
}

// The operands are the gradient, the constants, the seed and the tables. The results are the
// tables, changed in place, and then `out`, which kAdd lacks.
RunJob AsRunJob(const Frame& f, Action action, size_t num_tables, int64_t num_constants) {
  constexpr size_t kFirstTable = 12;
  const bool adds = action == Action::kAdd;
  f.Check(kFirstTable + num_tables, num_tables + !adds, {kFirstTable, num_tables});
  const Buffer constants = f.in[kFirstTable - 2], seed = f.in[kFirstTable - 1];
  RunJob job;
  job.action = action;
  job.runs = AsSortedGrad(f);
  const DenseView& values = job.runs.values;
  Require(job.runs.scale || action == Action::kNorms, "the scale", "be given");
  if (action == Action::kRowStep) {
    Require(!job.runs.offsets && !job.runs.run_scales && values.width == 1, "the gradient",
            "be one column of norms, without offsets or the runs' scales");
  }
  job.constants = AsOptionalFloats(constants, "the constants", num_constants, values.type);
  Require(job.constants || adds || num_constants == 0, "the constants", "be given");
  if (Size(seed) > 0) job.seed = AsUint32(seed, "the seed", 1);

  for (size_t i = 0; i < num_tables; ++i) {
    const DenseView& table = job.tables[i] = AsTable(f.out[i], "a table", values.width);
    Require(table.rows == job.tables[0].rows && (table.rows == 0 || table.width == values.width),
            "a table", "be as high as the others and as wide as the values");
    Require(table.type == values.type ||
                (adds && values.type == Float::kF32 && SizeOf(table.type) == 2),
            "a table", "have the values' type");
  }
  if (adds) return job;
  job.out = AsRows(f.out.back(), "the result");
  const int64_t width = action == Action::kNorms ? 1 : values.width;
  Require(job.out.type == values.type && job.out.rows == job.runs.capacity &&
              (job.out.rows == 0 || job.out.width == width),
          "the result", "have a row for each run, of the values' type");
  return job;
}

float* ResultOfReadBarrier(const Frame& f) {
  Require(f.out.size() == 1 && Size(f.out.back()) == 1, "the result", "be one number");
  return static_cast<float*>(AsOptionalFloats(f.out.back(), "the result", 1, Float::kF32));
}

}  // namespace embag
