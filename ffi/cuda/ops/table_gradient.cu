// Dense gradients of tables. The ids are sorted, and each named row is then one run's sum.
#include "ffi/cuda/kernels/runs.cuh"
#include "ffi/cuda/ops/offsets.cuh"
#include "ffi/cuda/ops/ops.h"
#include "ffi/cuda/ops/sort.cuh"
#include "ffi/cuda/ops/table_groups.cuh"

namespace embag::cuda {
namespace {

// The runs' rows count through a group of tables, as if those were laid end to end. A run's terms
// are its table's columns of the cotangent.
template <typename S>
struct FieldReducer : RunReducer<S> {
  using Total = typename RunReducer<S>::Total;

  Fields group;
  const uint32_t* rows;

  EMBAG_DEVICE const Field& FieldOf(uint32_t run) const {
    return group.fields[group.AtRow(rows[run])];
  }
  EMBAG_DEVICE Total Reduce(uint32_t run, Range range, uint32_t column) const {
    const Field& field = FieldOf(run);
    if (column >= field.table.width) return {};
    return RunReducer<S>::Reduce(run, range, field.first_column + column);
  }
};

template <typename S>
void WriteRowsAs(S, const SortedGrad& runs, const Fields& group, Call& call) {
  const FieldReducer<S> reducer{RunReducer<S>(runs), group, runs.rows};
  const auto totals = ReduceLongSegments(reducer, SegmentsOf(runs), group.widest, call);
  const Workers workers(runs, totals.slots);
  const auto each = [=] __device__(uint32_t worker, uint32_t pack) {
    workers.ForRunsInUse(worker, [&](uint32_t run) {
      const Field& field = totals.reducer.FieldOf(run);
      if (pack * S::kLanes >= field.table.width) return;
      const uint32_t row = totals.reducer.rows[run] - field.first_row;
      WriteConverted(totals(run, pack), field.table, row, pack * S::kLanes);
    });
  };
  ForEachPack<RunReducer<S>::kResident>(call, workers.size(), totals.slots.packs, each);
}

// Writes each run's sum to its row. The runs come from this call's sort, so their rows are sound.
void WriteRows(const SortedGrad& runs, const Fields& group, Float sum, Call& call) {
  const int lanes = CommonLanes({Int32sLike(runs.values, runs.argmax)}, group.lanes);
  WithShape(runs.values.type, sum, lanes,
            [&](auto shape) { WriteRowsAs(shape, runs, group, call); });
}

template <typename Sum>
void TransposeAndSum(const GradientJob job, Call& call) {
  const Segments bags = CheckedSegments(job.bags, call);
  const Keys unsorted = KeysOfBags(job.bags, bags, call);
  SortedGrad runs = RoomForRuns(unsorted, call);
  const Keys keys = SortIntoRuns(unsorted, runs, call);

  runs.values = job.cotangent;
  runs.argmax = job.argmax;
  runs.entries.bag_ids = call.Take<int32_t>(keys.size);
  if (job.argmax) runs.entries.position_in_bag = call.Take<int32_t>(keys.size);
  if (job.weights || job.divisors) runs.entries.weights = call.Take<Sum>(keys.size);
  const Entries entries = runs.entries;
  ForEach(call, keys.size, [=] __device__(int64_t entry) {
    if (!keys.Kept(entry)) return;
    WriteEntry<Sum>(job, keys.positions[entry], bags.At(keys.positions[entry]), entries, entry);
  });

  Fields alone;
  alone.Add(job.out, job.cotangent);
  WriteRows(runs, alone, job.accumulation_type, call);
}

// One sort serves the whole group.
void GroupGradient(const Fields group, Call call) {
  const uint32_t fields = group.count;
  const auto row_at = [=] __device__(uint32_t position) {
    const Field& field = group.fields[position % fields];
    const int64_t id = group.Id(position / fields, position % fields);
    return 0 <= id && id < field.table.rows ? field.first_row + id : -1;
  };
  const Keys unsorted = MakeKeys(group.joined.rows * fields, group.rows, row_at, call);
  SortedGrad runs = RoomForRuns(unsorted, call);
  const Keys keys = SortIntoRuns(unsorted, runs, call);
  ForEach(call, keys.size, [=] __device__(int64_t entry) { keys.positions[entry] /= fields; });

  runs.values = group.joined;
  runs.entries.bag_ids = keys.positions;
  WriteRows(runs, group, group.joined.type == Float::kF64 ? Float::kF64 : Float::kF32, call);
}

}  // namespace

void TableGradient(const GradientJob& job, Call& call) {
  call.Clear(job.out.data, job.out.Bytes());
  if (job.out.Bytes() == 0 || job.bags.num_ids == 0 || job.bags.num_bags == 0) return;
  (job.accumulation_type == Float::kF64 ? TransposeAndSum<double> : TransposeAndSum<float>)(job,
                                                                                            call);
}

void MultiTakeTranspose(const MultiTakeJob& job, Call& call) {
  for (const DenseView& table : job.tables) call.Clear(table.data, table.Bytes());
  for (const Fields& group : GroupFields(job)) {
    if (group.joined.Bytes() > 0 && group.rows > 0) GroupGradient(group, call);
  }
}

}  // namespace embag::cuda
