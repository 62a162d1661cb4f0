#include "ffi/cpu/handlers.h"

#include <algorithm>
#include <utility>

#include "ffi/common/operands.h"
#include "ffi/cpu/huge_pages.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

// What an operation gets in addition to its job: XLA's threads, and scratch memory.
struct Call final : Threads {
  explicit Call(ffi::ThreadPool& threads) : pool(threads) {}

  int64_t Count() const override { return pool.num_threads(); }
  void Schedule(std::function<void()> work) override { pool.Schedule(std::move(work)); }

  void* ScratchFor(int64_t ids) const {
    Require(ids < scratch_ids, "the scratch buffer", "be large enough");
    return scratch;
  }

  ffi::ThreadPool& pool;
  void* scratch = nullptr;
  int64_t scratch_ids = 0;
};

template <auto kMakeJob, auto kPool>
void Pool(const Frame& f, Call& call) {
  const PoolJob job = kMakeJob(f);
  const TableVisit visit(job.table);
  kPool(job, call);
}

template <auto kMakeJob>
void Gradient(const Frame& f, Call& call) {
  const GradientJob job = kMakeJob(f);
  TableGradient(job, call.ScratchFor(job.bags.num_ids), call);
}

void Dots(const Frame& f, Call& call) { RowDot(MakeRowDotJob(f), call); }
void Norms(const Frame& f, Call& call) { IdNorms(MakeNormJob(f), call); }
void Sizes(const Frame& f, Call&) { BagSizes(MakeBagSizeJob(f)); }
void BagIds(const Frame& f, Call&) { IdBags(MakeIdBagJob(f)); }
void Put(const Frame& f, Call&) { PutRows(MakePutJob(f)); }
void Multi(const Frame& f, Call& call) { MultiTake(MakeMultiTakeJob(f), call); }
void Join(const Frame& f, Call& call) { JoinFeatures(MakeFeatureJob(f), call); }
void Stack(const Frame& f, Call& call) { StackTables(MakeStackJob(f), call); }
void List(const Frame& f, Call& call) { ListEntries(MakeEntriesJob(f), call); }
void ReadBarrier(const Frame& f, Call&) { *ResultOfReadBarrier(f) = 1; }

void CheckIds(const Frame& f, Call&) {
  const CheckJob job = MakeCheckJob(f);
  const Fault fault = FirstFault(job.checks);
  *job.is_bad = fault.kind != Fault::kNone;
  if (*job.is_bad) Report(fault, job.for_gradient);
}

void DropEntries(const Frame& f, Call&) {
  const auto [keys, flag, result] = f.Expect<2, 1>({0, 1});
  uint32_t* words = AsUint32(result, "the keys", Size(keys));
  if (*AsInt32(flag, "the flag", 1) != 0) std::fill_n(words, Size(keys), 0);
}

template <auto kMakeJob>
void Columns(const Frame& f, Call& call) {
  MoveColumns(kMakeJob(f), call);
}

void Counts(const Frame& f, Call& call) {
  const CountJob job = MakeIdCountJob(f);
  IdCounts(job, call.ScratchFor(job.bags.num_ids), call);
}

void MultiTranspose(const Frame& f, Call& call) {
  const MultiTakeJob job = MakeMultiTakeTransposeJob(f);
  MultiTakeTranspose(job, call.ScratchFor(job.tables.size() * (job.joined.rows + 1) - 1), call);
}

void Sort(const Frame& f, Call& call) {
  const SortJob job = MakeSortJob(f);
  SortEntries(job, call.ScratchFor(job.entries.size), call);
}

void SumShortTable(const Frame& f, Call& call) {
  const CoalesceJob job = MakeCoalesceJob(f);
  Coalesce(job, call.ScratchFor(job.entries.size), call);
}

template <Action kAction>
void Consume(const Frame& f, Call& call) {
  const RunJob job = MakeRunJob<kAction>(f);
  const TableVisit visits[] = {TableVisit(job.tables[0]), TableVisit(job.tables[1])};
  ConsumeRuns(job, call);
}

void Rowwise(const Frame& f, Call& call) {
  const RowwiseJob job = MakeRowwiseJob(f);
  const TableVisit visit(job.totals);
  RowwiseAdagrad(job, call);
}

// A vocabulary's array is read at random, as a table is.
TableVisit VisitOf(const Buckets& buckets) {
  return TableVisit({buckets.slots, Float::kF32, int64_t{buckets.mask} + 1, kBucketSlots});
}
TableVisit VisitOf(void* data, int64_t words) { return TableVisit({data, Float::kF32, words, 1}); }

void Find(const Frame& f, Call& call) {
  const FindJob job = MakeFindJob(f);
  const TableVisit visits[] = {VisitOf(job.index), VisitOf(job.keys, int64_t{2} * job.num_rows)};
  FindKeys(job, call);
}

void Insert(const Frame& f, Call& call) {
  const InsertJob job = MakeInsertJob(f);
  const int64_t rows = job.find.num_rows;
  const TableVisit visits[] = {VisitOf(job.find.index), VisitOf(job.find.keys, 2 * rows),
                               VisitOf(job.last_used, rows), VisitOf(job.counts)};
  InsertKeys(job, call);
}

using Operation = void(const Frame&, Call&);

template <Operation* kOperation, int64_t kBytesPerId>
ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
               ffi::Dictionary attributes) {
  return WithoutExceptions([&] {
    Frame frame(args, rets, attributes);
    Call call(pool);
    if constexpr (kBytesPerId > 0) {
      const Buffer scratch = frame.PopScratch();
      call.scratch = scratch.untyped_data();
      call.scratch_ids = Size(scratch) / kBytesPerId;
    }
    kOperation(frame, call);
  });
}

template <Operation* kOperation, int64_t kBytesPerId = 0>
Target MakeTarget() {
  XLA_FFI_DEFINE_HANDLER(
      kHandler, (Run<kOperation, kBytesPerId>),
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());
  return {kHandler, kBytesPerId};
}

}  // namespace

std::map<std::string, Target> Targets() {
  return {
      {"pool", MakeTarget<Pool<MakeSumJob, PoolSum>>()},
      {"pool_transpose", MakeTarget<Gradient<MakeSumGradientJob>, kScratchBytesPerId>()},
      {"row_dot", MakeTarget<Dots>()},
      {"max_pool", MakeTarget<Pool<MakeMaxJob, PoolMax>>()},
      {"scatter_argmax", MakeTarget<Gradient<MakeMaxGradientJob>, kScratchBytesPerId>()},
      {"id_norms", MakeTarget<Norms>()},
      {"id_counts", MakeTarget<Counts, kScratchBytesPerId>()},
      {"bag_sizes", MakeTarget<Sizes>()},
      {"id_bags", MakeTarget<BagIds>()},
      {"check_ids", MakeTarget<CheckIds>()},
      {"put_rows", MakeTarget<Put>()},
      {"multi_take", MakeTarget<Multi>()},
      {"multi_take_transpose", MakeTarget<MultiTranspose, kMultiScratchBytesPerId>()},
      {"join_features", MakeTarget<Join>()},
      {"join_columns", MakeTarget<Columns<MakeJoinColumnsJob>>()},
      {"split_columns", MakeTarget<Columns<MakeSplitColumnsJob>>()},
      {"stack_tables", MakeTarget<Stack>()},
      {"list_entries", MakeTarget<List>()},
      {"drop_entries", MakeTarget<DropEntries>()},
      {"sort", MakeTarget<Sort, kSortScratchBytesPerId>()},
      {"coalesce", MakeTarget<SumShortTable, kScratchBytesPerId>()},
      {"run_norms", MakeTarget<Consume<Action::kNorms>>()},
      {"run_sums", MakeTarget<Consume<Action::kSums>>()},
      {"add_runs", MakeTarget<Consume<Action::kAdd>>()},
      {"adagrad", MakeTarget<Consume<Action::kAdagrad>>()},
      {"adam", MakeTarget<Consume<Action::kAdam>>()},
      {"rowwise_adagrad", MakeTarget<Rowwise>()},
      {"find_keys", MakeTarget<Find>()},
      {"insert_keys", MakeTarget<Insert>()},
      {"read_barrier", MakeTarget<ReadBarrier>()},
  };
}

}  // namespace embag
