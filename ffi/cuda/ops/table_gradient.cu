// Dense gradients of tables. The ids are sorted, and each touched row is then one run's sum.
#include "ffi/cuda/kernels/runs.cuh"
#include "ffi/cuda/ops/offsets.cuh"
#include "ffi/cuda/ops/ops.h"
#include "ffi/cuda/ops/sort.cuh"
#include "ffi/cuda/ops/table_groups.cuh"

namespace embag::cuda {
namespace {

// Sums runs for a group of tables. The runs number the rows as if the tables were laid end to end,
// and a run sums only its table's columns of the cotangent.
template <typename S>
struct GroupReducer : RunReducer<S> {
  using Total = typename RunReducer<S>::Total;

  TableGroup group;
  const uint32_t* rows;

  EMBAG_DEVICE const Member& MemberOf(uint32_t run) const {
    return group.members[group.AtRow(rows[run])];
  }
  EMBAG_DEVICE Total Reduce(uint32_t run, Range range, uint32_t column) const {
    const Member& member = MemberOf(run);
    if (column >= member.table.width) return {};
    return RunReducer<S>::Reduce(run, range, member.first_column + column);
  }
};

template <typename S>
void WriteRowsAs(S, const SortedGrad& runs, const TableGroup& group, Call& call) {
  const GroupReducer<S> reducer{RunReducer<S>(runs), group, runs.rows};
  const auto totals = ReduceLongSegments(reducer, SegmentsOf(runs), group.widest, call);
  const Workers workers(runs, totals.slots);
  const auto each = [=] __device__(uint32_t worker, uint32_t pack) {
    workers.ForRunsInUse(worker, [&](uint32_t run) {
      const Member& member = totals.reducer.MemberOf(run);
      if (pack * S::kLanes >= member.table.width) return;
      const uint32_t row = totals.reducer.rows[run] - member.first_row;
      WriteConverted(totals(run, pack), member.table, row, pack * S::kLanes);
    });
  };
  ForEachPack<RunReducer<S>::kResident>(call, workers.size(), totals.slots.packs, each);
}

// Writes each run's sum to its row. The runs come from this call's sort, so no row is checked.
void WriteRows(const SortedGrad& runs, const TableGroup& group, Float sum, Call& call) {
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

  TableGroup alone;
  alone.Add(job.out, job.cotangent);
  WriteRows(runs, alone, job.accumulation_type, call);
}

// One sort serves the whole group.
void GroupGradient(const TableGroup group, Call call) {
  const uint32_t num_tables = group.count;
  const auto row_at = [=] __device__(uint32_t position) {
    const Member& member = group.members[position % num_tables];
    const int64_t id = group.Id(position / num_tables, position % num_tables);
    return 0 <= id && id < member.table.rows ? member.first_row + id : -1;
  };
  const Keys unsorted = MakeKeys(group.joined.rows * num_tables, group.rows, row_at, call);
  SortedGrad runs = RoomForRuns(unsorted, call);
  const Keys keys = SortIntoRuns(unsorted, runs, call);
  ForEach(call, keys.size, [=] __device__(int64_t entry) { keys.positions[entry] /= num_tables; });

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
  for (const TableGroup& group : GroupTables(job)) {
    if (group.joined.Bytes() > 0 && group.rows > 0) GroupGradient(group, call);
  }
}

}  // namespace embag::cuda
