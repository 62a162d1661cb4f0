// The module jax_embag._cuda: an XLA FFI handler for each kernel, and the scratch that each needs.
// A handler takes the same operands and attributes as on the CPU, and its last result is scratch.
// Importing the module makes no CUDA call.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "ffi/common/operands.h"
#include "ffi/cuda/ops/ops.h"
#include "ffi/cuda/scratch.h"

namespace embag::cuda {
namespace {

template <auto kMakeJob, auto kOperation>
ffi::Error Run(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets rets,
               ffi::Dictionary attributes) {
  return WithoutExceptions([&] {
    Frame frame(args, rets, attributes);
    const Buffer scratch = frame.PopScratch();
    Call call(stream, scratch.untyped_data(), scratch.size_bytes());
    kOperation(kMakeJob(frame), call);
  });
}

// The handlers and their ScratchNeeds, by kernel name.
struct Handlers {
  nanobind::dict capsules;
  nanobind::dict scratch;

  // A handler's launches depend only on its buffers' shapes and addresses, so XLA may record them.
  template <auto kMakeJob, auto kOperation>
  void Add(const char* name, ScratchNeed need) {
    XLA_FFI_DEFINE_HANDLER(kHandler, (Run<kMakeJob, kOperation>),
                           ffi::Ffi::Bind()
                               .Ctx<ffi::PlatformStream<cudaStream_t>>()
                               .RemainingArgs()
                               .RemainingRets()
                               .Attrs(),
                           {ffi::Traits::kCmdBufferCompatible});
    capsules[name] = nanobind::capsule(reinterpret_cast<void*>(kHandler));
    scratch[name] = nanobind::make_tuple(need.fixed_bytes, need.bytes_per_id, need.partial_rows);
  }

  Handlers() {
    Add<MakeSumJob, PoolSum>("pool", kForSums);
    Add<MakeSumGradientJob, TableGradient>("pool_transpose", kForGradients);
    Add<MakeRowDotJob, RowDot>("row_dot", kForBagIds);
    Add<MakeMaxJob, PoolMax>("max_pool", kForMaxima);
    Add<MakeMaxGradientJob, TableGradient>("scatter_argmax", kForGradients);
    Add<MakeNormJob, IdNorms>("id_norms", kForNothing);
    Add<MakeIdCountJob, IdCounts>("id_counts", kForCounting);
    Add<MakeBagSizeJob, BagSizes>("bag_sizes", kForSums);
    Add<MakeCheckJob, CheckIds>("check_ids", kForNothing);
    Add<MakePutJob, PutRows>("put_rows", kForNothing);
    Add<MakeMultiTakeJob, MultiTake>("multi_take", kForNothing);
    Add<MakeMultiTakeTransposeJob, MultiTakeTranspose>("multi_take_transpose", kForGradients);
    Add<MakeFeatureJob, JoinFeatures>("join_features", kForJoining);
    Add<MakeEntriesJob, ListEntries>("list_entries", kForNothing);
    Add<MakeSortJob, SortEntries>("sort", kForSorting);
    Add<MakeStepJob, StepRuns>("step_runs", kForSums);
    Add<ResultOfReadBarrier, WriteOne>("read_barrier", kForNothing);
  }
};

}  // namespace

NB_MODULE(_cuda, module) {
  module.def("registrations", [] { return Handlers().capsules; });
  module.def("probe_device", ProbeDevice, nanobind::call_guard<nanobind::gil_scoped_release>());
  module.attr("SCRATCH_NEEDS") = Handlers().scratch;
  module.attr("PIECE") = kPiece;
  module.attr("BYTES_PER_SLOT") = kBytesPerSlot;
}

}  // namespace embag::cuda
