#include "ffi/cuda/handlers.h"

#include "ffi/common/binding.h"
#include "ffi/common/operands.h"
#include "ffi/common/run_operands.h"
#include "ffi/cuda/ops/ops.h"

namespace embag::cuda {
namespace {

struct Frame {
  Buffers in;
  Buffers out;  // without the scratch
  ffi::Dictionary attributes;

  template <typename T>
  T Attribute(const char* name) const {
    Require(attributes.contains<T>(name), name, "be given, with its kernel's type");
    return ValueOf(attributes.get<T>(name));
  }

  // Checks the counts, and gives what every call on bags starts with.
  BagOperands WithBags(size_t other_operands, size_t results) const {
    RequireCounts(in, 2 + other_operands, out, results);
    return {in[0], in[1], Attribute<bool>("has_padding"), Attribute<int64_t>("padding")};
  }
};

void Sum(const Frame& f, Call& call) {
  const BagOperands bags = f.WithBags(3, 1);
  PoolSum(MakeSumJob(bags, f.in[2], f.in[3], f.in[4], f.out[0], f.Attribute<bool>("poison")), call);
}

void Max(const Frame& f, Call& call) {
  const BagOperands bags = f.WithBags(2, 2);
  PoolMax(MakeMaxJob(bags, f.in[2], f.in[3], f.out[0], f.out[1], f.Attribute<bool>("poison")),
          call);
}

void SumGradient(const Frame& f, Call& call) {
  const BagOperands bags = f.WithBags(3, 1);
  TableGradient(MakeSumGradientJob(bags, f.in[2], f.in[3], f.in[4], f.out[0]), call);
}

void MaxGradient(const Frame& f, Call& call) {
  const BagOperands bags = f.WithBags(2, 1);
  TableGradient(MakeMaxGradientJob(bags, f.in[2], f.in[3], f.out[0]), call);
}

void Dots(const Frame& f, Call& call) {
  const BagOperands bags = f.WithBags(3, 1);
  RowDot(MakeRowDotJob(bags, f.in[2], f.in[3], f.in[4], f.out[0]), call);
}

void Norms(const Frame& f, Call& call) {
  const BagOperands bags = f.WithBags(1, 1);
  IdNorms(MakeNormJob(bags, f.in[2], f.out[0], f.Attribute<double>("p")), call);
}

void Counts(const Frame& f, Call& call) {
  const BagOperands bags = f.WithBags(1, 1);
  IdCounts(MakeIdCountJob(bags, f.in[2], f.out[0]), call);
}

void Sizes(const Frame& f, Call& call) {
  const BagOperands bags = f.WithBags(1, 1);
  BagSizes(MakeBagSizeJob(bags, f.in[2], f.out[0]), call);
}

void Numbers(const Frame& f, Call& call) {
  RequireCounts(f.in, 1, f.out, 1);
  IdBags(MakeIdBagJob(f.in[0], f.out[0]), call);
}

void Put(const Frame& f, Call& call) {
  const BagOperands bags = f.WithBags(2, 1);
  PutRows(MakePutJob(bags, f.in[2], f.in[3], f.out[0]), call);
}

void Multi(const Frame& f, Call& call) {
  Require(!f.in.empty() && f.out.size() == 1, "the call", "have ids and one result");
  const Buffers tables(f.in.begin() + 1, f.in.end());
  MultiLookup(MakeMultiJob(f.in[0], tables, f.out[0], f.Attribute<bool>("poison")), call);
}

void MultiTranspose(const Frame& f, Call& call) {
  RequireCounts(f.in, 2, f.out, f.out.size());
  MultiGradient(MakeMultiJob(f.in[0], f.out, f.in[1], false), call);
}

void Sort(const Frame& f, Call& call) { SortEntries(MakeSortJob(f.in, f.out), call); }

template <Action kAction>
void Consume(const Frame& f, Call& call) {
  ConsumeRuns(MakeRunJob(kAction, f.in, f.out), call);
}

void AddUp(const Frame& f, Call& call) { Accumulate(MakeAccumulateJob(f.in, f.out), call); }

// Gives 1. XLA cannot know that it ignores its operands, and so runs it after all of them.
void After(const Frame& f, Call& call) {
  Require(f.out.size() == 1 && Size(f.out[0]) == 1, "the result", "be one number");
  WriteOne(static_cast<float*>(AsFactors(f.out[0], "the result", 1, Float::kF32)), call);
}

using Operation = void(const Frame&, Call&);

template <Operation* kOperation>
ffi::Error Run(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets rets,
               ffi::Dictionary attributes) {
  return WithoutExceptions([&] {
    Frame frame{BuffersOf(args), BuffersOf(rets), attributes};
    const Buffer scratch = PopScratch(frame.out);
    Call call(stream, scratch.untyped_data(), scratch.size_bytes());
    kOperation(frame, call);
  });
}

// What a handler queues follows from its buffers' shapes and addresses, so XLA may record it once.
template <Operation* kOperation>
Target MakeTarget(ScratchNeed scratch) {
  XLA_FFI_DEFINE_HANDLER(kHandler, Run<kOperation>,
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
      {"pool", MakeTarget<Sum>(kForSums)},
      {"pool_transpose", MakeTarget<SumGradient>(kForGradients)},
      {"row_dot", MakeTarget<Dots>(kForBagNumbers)},
      {"max_pool", MakeTarget<Max>(kForMaxima)},
      {"pick_transpose", MakeTarget<MaxGradient>(kForGradients)},
      {"id_norms", MakeTarget<Norms>(kForNothing)},
      {"id_counts", MakeTarget<Counts>(kForCounting)},
      {"bag_sizes", MakeTarget<Sizes>(kForSums)},
      {"id_bags", MakeTarget<Numbers>(kForNothing)},
      {"put_rows", MakeTarget<Put>(kForNothing)},
      {"multi_take", MakeTarget<Multi>(kForNothing)},
      {"multi_take_transpose", MakeTarget<MultiTranspose>(kForGradients)},
      {"sort", MakeTarget<Sort>(kForSorting)},
      {"run_norms", MakeTarget<Consume<Action::kNorms>>(kForSums)},
      {"run_sums", MakeTarget<Consume<Action::kSums>>(kForSums)},
      {"add_runs", MakeTarget<Consume<Action::kAdd>>(kForSums)},
      {"adagrad", MakeTarget<Consume<Action::kAdagrad>>(kForSums)},
      {"adam", MakeTarget<Consume<Action::kAdam>>(kForSums)},
      {"accumulate", MakeTarget<AddUp>(kForNothing)},
      {"after", MakeTarget<After>(kForNothing)},
  };
}

}  // namespace embag::cuda
