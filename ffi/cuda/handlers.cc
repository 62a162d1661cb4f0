#include "ffi/cuda/handlers.h"

#include "ffi/common/operands.h"
#include "ffi/cuda/ops/ops.h"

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

// A handler's launches depend only on its buffers' shapes and addresses, so XLA may record them.
template <auto kMakeJob, auto kOperation>
Target MakeTarget(ScratchNeed scratch) {
  XLA_FFI_DEFINE_HANDLER(kHandler, (Run<kMakeJob, kOperation>),
                         ffi::Ffi::Bind()
                             .Ctx<ffi::PlatformStream<cudaStream_t>>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs(),
                         {ffi::Traits::kCmdBufferCompatible});
  return {kHandler, scratch};
}

}  // namespace

std::map<std::string, Target> Targets() {
  return {
      {"pool", MakeTarget<MakeSumJob, PoolSum>(kForSums)},
      {"pool_transpose", MakeTarget<MakeSumGradientJob, TableGradient>(kForGradients)},
      {"row_dot", MakeTarget<MakeRowDotJob, RowDot>(kForBagIds)},
      {"max_pool", MakeTarget<MakeMaxJob, PoolMax>(kForMaxima)},
      {"scatter_argmax", MakeTarget<MakeMaxGradientJob, TableGradient>(kForGradients)},
      {"id_norms", MakeTarget<MakeNormJob, IdNorms>(kForNothing)},
      {"id_counts", MakeTarget<MakeIdCountJob, IdCounts>(kForCounting)},
      {"bag_sizes", MakeTarget<MakeBagSizeJob, BagSizes>(kForSums)},
      {"id_bags", MakeTarget<MakeIdBagJob, IdBags>(kForNothing)},
      {"check_ids", MakeTarget<MakeCheckJob, CheckIds>(kForNothing)},
      {"put_rows", MakeTarget<MakePutJob, PutRows>(kForNothing)},
      {"multi_take", MakeTarget<MakeMultiTakeJob, MultiTake>(kForNothing)},
      {"multi_take_transpose",
       MakeTarget<MakeMultiTakeTransposeJob, MultiTakeTranspose>(kForGradients)},
      {"join_features", MakeTarget<MakeFeatureJob, JoinFeatures>(kForJoining)},
      {"list_entries", MakeTarget<MakeEntriesJob, ListEntries>(kForNothing)},
      {"sort", MakeTarget<MakeSortJob, SortEntries>(kForSorting)},
      {"run_norms", MakeTarget<MakeRunJob<Action::kNorms>, ConsumeRuns>(kForSums)},
      {"run_sums", MakeTarget<MakeRunJob<Action::kSums>, ConsumeRuns>(kForSums)},
      {"add_runs", MakeTarget<MakeRunJob<Action::kAdd>, ConsumeRuns>(kForSums)},
      {"adagrad", MakeTarget<MakeRunJob<Action::kAdagrad>, ConsumeRuns>(kForSums)},
      {"adam", MakeTarget<MakeRunJob<Action::kAdam>, ConsumeRuns>(kForSums)},
      {"rowwise_adagrad", MakeTarget<MakeRowwiseJob, RowwiseAdagrad>(kForNothing)},
      {"read_barrier", MakeTarget<ResultOfReadBarrier, WriteOne>(kForNothing)},
  };
}

}  // namespace embag::cuda
