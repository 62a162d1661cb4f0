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

// The ten arrays that a step on runs starts with.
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

// Reads what follows the gradient in a step's call, from operand `first` on: the constants, mean
// squares, rate, decay and seed, then the rule's states with any row state last, and the table.
// The results are the states, and then any of the table, the updates and the norms. Attributes say
// which, because XLA runs calls that have empty results one after another.
StepJob AsStepJob(const Frame& f, size_t first, const SortedGrad& runs, int64_t width) {
  StepJob job;
  job.runs = runs;
  job.rule = RuleNumber(f.Attribute<std::string_view>("rule"));
  Require(job.rule < kNumRules, "the rule", "be one of optimizer_rules.h");
  job.adds = f.Attribute<bool>("gives_table");
  const bool gives_updates = f.Attribute<bool>("gives_updates");
  const bool gives_norms = f.Attribute<bool>("gives_norms");
  Require(runs.scale, "the scale", "be given");
  const Float type = runs.values.type;
  const size_t first_state = first + 5;
  // The first of these arrays sets num_rows, which is kMaxRows until then.
  const auto by_row = [&](Buffer buffer, const char* name, int64_t columns) {
    const DenseView view = AsTable(buffer, name, columns);
    Require((job.num_rows == kMaxRows || view.rows == job.num_rows) &&
                (view.rows == 0 || view.width == columns),
            name, "be as high as the other arrays, and as wide as the rule needs");
    Require(view.type == type || (type == Float::kF32 && SizeOf(view.type) == 2), name,
            "have the values' type");
    job.num_rows = view.rows;
    return view;
  };
  const auto state = [&](size_t i, int64_t columns) {
    Require(FloatType(f.out[i], "a state") == type, "a state", "have the values' type");
    return by_row(f.out[i], "a state", columns);
  };
  bool reads_table = job.adds;
  WithRule<float>(job.rule, [&](auto rule) {
    const size_t states = rule.kStates + rule.kHasRowState, in_place = states + job.adds;
    f.Check(first_state + states + 1, in_place + gives_updates + gives_norms,
            {first_state, in_place});
    for (int i = 0; i < rule.kStates; ++i) job.states[i] = state(i, width);
    if (rule.kHasRowState) job.row_state = state(rule.kStates, 1);
    constexpr int64_t kConstants = sizeof rule / sizeof(float);  // An empty rule takes one byte.
    job.constants = AsOptionalFloats(f.in[first], "the constants", kConstants, type);
    Require(job.constants || kConstants == 0, "the constants", "be given");
    reads_table |= rule.kReadsParameter;
  });
  job.mean_squares = AsOptionalFloats(f.in[first + 1], "the mean squares", runs.capacity, type);
  job.rate = AsOptionalFloats(f.in[first + 2], "the rate", 1, type);
  job.decay = AsOptionalFloats(f.in[first + 3], "the decay", 1, type);
  if (Size(f.in[first + 4]) > 0) job.seed = AsUint32(f.in[first + 4], "the seed", 1);
  if (reads_table || job.decay) job.table = by_row(f.in.back(), "the table", width);

  if (gives_updates) {
    const Buffer updates = f.out[f.out.size() - 1 - gives_norms];
    if (void* data = AsOptionalFloats(updates, "the updates", runs.capacity * width, type)) {
      job.updates = {data, type, runs.capacity, width};
    }
  }
  if (gives_norms) job.norms = AsOptionalFloats(f.out.back(), "the norms", runs.capacity, type);
  Require(!job.norms || job.rule == 0, "a step that gives norms", "have the identity rule");
  return job;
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

StepJob MakeStepJob(const Frame& f) {
  const SortedGrad runs = AsSortedGrad(f);
  return AsStepJob(f, 10, runs, runs.values.width);
}

// The attributes `starts` and `width` say where the bags' rows lie in the values.
EntriesStepJob MakeEntriesStepJob(const Frame& f) {
  const auto [keys, bag_ids, weights, no_positions, values, scale] = f.Operands<6>();
  SortedGrad runs;
  runs.values = AsValues(values);
  Require(Size(no_positions) == 0, "the positions", "be absent");
  runs.entries = AsEntries(bag_ids, weights, no_positions, runs.values.type);
  runs.scale = AsOptionalFloats(scale, "the scale", 1, runs.values.type);
  const auto starts = f.Attribute<ffi::Span<const int64_t>>("starts");
  const Columns columns =
      AsColumns(starts.begin(), starts.size(), f.Attribute<int64_t>("width"), runs.values);
  const StepJob step = AsStepJob(f, 6, runs, columns.width);
  return {AsUint32(keys, "the keys", runs.entries.size), step, columns};
}

float* ResultOfReadBarrier(const Frame& f) {
  Require(f.out.size() == 1 && Size(f.out.back()) == 1, "the result", "be one number");
  return static_cast<float*>(AsOptionalFloats(f.out.back(), "the result", 1, Float::kF32));
}

}  // namespace embag
