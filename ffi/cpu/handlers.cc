// The module jax_embag._cpu: an XLA FFI handler for each kernel, and the kernels' settings.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "ffi/common/operands.h"
#include "ffi/cpu/huge_pages.h"
#include "ffi/cpu/isa.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

struct XlaThreads final : Threads {
  explicit XlaThreads(ffi::ThreadPool& threads) : pool(threads) {}

  int64_t Count() const override { return pool.num_threads(); }
  void Schedule(std::function<void()> work) override { pool.Schedule(std::move(work)); }

  ffi::ThreadPool& pool;
};

// The number of ids that a job needs scratch for.
int64_t ScratchIds(const GradientJob& job) { return job.bags.num_ids + 1; }
int64_t ScratchIds(const CountJob& job) { return job.bags.num_ids + 1; }
int64_t ScratchIds(const SortJob& job) { return job.entries.size + 1; }
int64_t ScratchIds(const CoalesceJob& job) { return job.entries.size + 1; }
int64_t ScratchIds(const MultiTakeJob& job) { return job.tables.size() * (job.joined.rows + 1); }

// Other operations also pool, from temporary arrays. Only a user's table should move to huge pages.
template <auto kPool>
void PoolFromTable(const PoolJob& job, Threads& threads) {
  const TableVisit visit(job.table);
  kPool(job, threads);
}

void CheckIds(const CheckJob& job, Threads&) {
  const Fault fault = FirstFault(job.checks);
  *job.is_bad = fault.kind != Fault::kNone;
  if (*job.is_bad) Report(fault, job.for_gradient);
}

// drop_entries clears all of a gradient's keys if its flag is set, and otherwise none.
ffi::Span<uint32_t> KeysToDrop(const Frame& f) {
  const auto [old_keys, flag, keys] = f.Expect<2, 1>({0, 1});
  const size_t count = *AsInt32(flag, "the flag", 1) != 0 ? Size(keys) : 0;
  return {AsUint32(keys, "the keys", Size(keys)), count};
}
void ClearKeys(ffi::Span<uint32_t> keys, Threads&) { std::fill(keys.begin(), keys.end(), 0); }

// All that read_barrier does. XLA runs it after its operands, which it never reads.
void WriteOne(float* to, Threads&) { *to = 1; }

template <auto kMakeJob, auto kOperation, int64_t kBytesPerId>
ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
               ffi::Dictionary attributes) {
  return WithoutExceptions([&] {
    Frame frame(args, rets, attributes);
    XlaThreads threads(pool);
    if constexpr (kBytesPerId == 0) {
      kOperation(kMakeJob(frame), threads);
    } else {
      const Buffer scratch = frame.PopScratch();
      const auto job = kMakeJob(frame);
      Require(ScratchIds(job) <= Size(scratch) / kBytesPerId, "the scratch buffer",
              "be large enough");
      kOperation(job, scratch.untyped_data(), threads);
    }
  });
}

// The handlers, and the bytes per id of each one whose last result is scratch, by kernel name.
struct Handlers {
  nanobind::dict capsules;
  nanobind::dict scratch;

  template <auto kMakeJob, auto kOperation, int64_t kBytesPerId = 0>
  void Add(const char* name) {
    XLA_FFI_DEFINE_HANDLER(
        kHandler, (Run<kMakeJob, kOperation, kBytesPerId>),
        ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());
    capsules[name] = nanobind::capsule(reinterpret_cast<void*>(kHandler));
    if (kBytesPerId > 0) scratch[name] = kBytesPerId;
  }

  Handlers() {
    Add<MakeSumJob, PoolFromTable<PoolSum>>("pool");
    Add<MakeSumGradientJob, TableGradient, kScratchBytesPerId>("pool_transpose");
    Add<MakeRowDotJob, RowDot>("row_dot");
    Add<MakeMaxJob, PoolFromTable<PoolMax>>("max_pool");
    Add<MakeMaxGradientJob, TableGradient, kScratchBytesPerId>("scatter_argmax");
    Add<MakeNormJob, IdNorms>("id_norms");
    Add<MakeIdCountJob, IdCounts, kScratchBytesPerId>("id_counts");
    Add<MakeBagSizeJob, BagSizes>("bag_sizes");
    Add<MakeCheckJob, CheckIds>("check_ids");
    Add<MakePutJob, PutRows>("put_rows");
    Add<MakeMultiTakeJob, MultiTake>("multi_take");
    Add<MakeMultiTakeTransposeJob, MultiTakeTranspose, kMultiScratchBytesPerId>(
        "multi_take_transpose");
    Add<MakeFeatureJob, JoinFeatures>("join_features");
    Add<MakePoolColumnsJob, PoolColumns>("pool_columns");
    Add<MakeJoinColumnsJob, MoveColumns>("join_columns");
    Add<MakeSplitColumnsJob, MoveColumns>("split_columns");
    Add<MakeStackJob, StackTables>("stack_tables");
    Add<MakeEntriesJob, ListEntries>("list_entries");
    Add<KeysToDrop, ClearKeys>("drop_entries");
    Add<MakeSortJob, SortEntries, kSortScratchBytesPerId>("sort");
    Add<MakeCoalesceJob, Coalesce, kScratchBytesPerId>("coalesce");
    Add<MakeStepJob, StepRuns>("step_runs");
    Add<MakeEntriesStepJob, StepEntries>("step_entries");
    Add<MakeFindJob, FindKeys>("find_keys");
    Add<MakeInsertJob, InsertKeys>("insert_keys");
    Add<MakeFindInSpansJob, FindInSpans>("find_in_spans");
    Add<MakeInsertSpansJob, InsertSpans>("insert_spans");
    Add<ResultOfReadBarrier, WriteOne>("read_barrier");
  }
};

}  // namespace

NB_MODULE(_cpu, module) {
  module.def("registrations", [] { return Handlers().capsules; });
  module.def("available_isas", AvailableIsas);
  module.def("active_isa", ActiveIsa);
  module.def("select_isa", SelectIsa);
  module.def("enable_huge_pages", EnableHugePages);
  module.attr("SCRATCH_BYTES_PER_ID") = Handlers().scratch;
}

}  // namespace embag
