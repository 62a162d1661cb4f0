// The handlers of lookups and their dense gradients.
#include "ffi/common/operands.h"
#include "ffi/cpu/binding.h"
#include "ffi/cpu/handlers.h"
#include "ffi/cpu/memory.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

void* ScratchFor(const Bags& bags, Buffer scratch) {
  return Scratch(scratch, (bags.num_ids + 1) * kScratchBytesPerId);
}

void Sum(Threads& threads, const BagOperands& bags, Buffer table, Buffer weights, Buffer divisors,
         Result out, bool poison) {
  const PoolJob job = MakeSumJob(bags, table, weights, divisors, *out, poison);
  const TableVisit visit(job.table);
  PoolSum(job, threads);
}

void Max(Threads& threads, const BagOperands& bags, Buffer table, Buffer weights, Result out,
         Result winners, bool poison) {
  const PoolJob job = MakeMaxJob(bags, table, weights, *out, *winners, poison);
  const TableVisit visit(job.table);
  PoolMax(job, threads);
}

void SumGradient(Threads& threads, const BagOperands& bags, Buffer cotangent, Buffer weights,
                 Buffer divisors, Result out, Result scratch) {
  const GradientJob job = MakeSumGradientJob(bags, cotangent, weights, divisors, *out);
  TableGradient(job, ScratchFor(job.bags, *scratch), threads);
}

void MaxGradient(Threads& threads, const BagOperands& bags, Buffer cotangent, Buffer winners,
                 Result out, Result scratch) {
  const GradientJob job = MakeMaxGradientJob(bags, cotangent, winners, *out);
  TableGradient(job, ScratchFor(job.bags, *scratch), threads);
}

void Dots(Threads& threads, const BagOperands& bags, Buffer table, Buffer cotangent,
          Buffer divisors, Result out) {
  RowDot(MakeRowDotJob(bags, table, cotangent, divisors, *out), threads);
}

void Norms(Threads& threads, const BagOperands& bags, Buffer table, Result out, double p) {
  IdNorms(MakeNormJob(bags, table, *out, p), threads);
}

void Counts(Threads& threads, const BagOperands& bags, Buffer height, Result out, Result scratch) {
  const CountJob job = MakeIdCountJob(bags, height, *out);
  IdCounts(job, ScratchFor(job.bags, *scratch), threads);
}

void Sizes(Threads&, const BagOperands& bags, Buffer height, Result out) {
  BagSizes(MakeBagSizeJob(bags, height, *out));
}

void Numbers(Threads&, Buffer offsets, Result out) { IdBags(MakeIdBagJob(offsets, *out)); }

void Put(Threads&, const BagOperands& bags, Buffer table, Buffer rows, Result out) {
  PutRows(MakePutJob(bags, table, rows, *out));
}

void Multi(Threads& threads, Buffer ids, ffi::RemainingArgs rest, Result out, bool poison) {
  MultiLookup(MakeMultiJob(ids, BuffersOf(rest), *out, poison), threads);
}

void MultiTranspose(Threads& threads, Buffer ids, Buffer cotangent, ffi::RemainingRets rest) {
  Buffers tables = BuffersOf(rest);
  const Buffer scratch = PopScratch(tables);
  const MultiJob job = MakeMultiJob(ids, tables, cotangent, false);
  const int64_t bytes = job.tables.size() * (job.joined.rows + 1) * kMultiScratchBytesPerId;
  MultiGradient(job, Scratch(scratch, bytes), threads);
}

template <auto kOperation>
struct OnBags {
  template <typename... Rest>
  ffi::Error operator()(ffi::ThreadPool pool, Buffer ids, Buffer offsets, bool has_padding,
                        int64_t padding, Rest... rest) const {
    const BagOperands bags{ids, offsets, has_padding, padding};
    return Guard(pool, [&](Threads& threads) { kOperation(threads, bags, rest...); });
  }
};

auto BindIds() { return Bind().Arg<Buffer>(); }

auto BindBags() {
  return BindIds().Arg<Buffer>().Attr<bool>("has_padding").Attr<int64_t>("padding");
}

XLA_FFI_DEFINE_HANDLER(
    kSum, OnBags<Sum>{},
    BindBags().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Attr<bool>("poison"));
XLA_FFI_DEFINE_HANDLER(
    kMax, OnBags<Max>{},
    BindBags().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Ret<Buffer>().Attr<bool>("poison"));
XLA_FFI_DEFINE_HANDLER(
    kSumGradient, OnBags<SumGradient>{},
    BindBags().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER(kMaxGradient, OnBags<MaxGradient>{},
                       BindBags().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER(kDots, OnBags<Dots>{},
                       BindBags().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER(kNorms, OnBags<Norms>{},
                       BindBags().Arg<Buffer>().Ret<Buffer>().Attr<double>("p"));
XLA_FFI_DEFINE_HANDLER(kCounts, OnBags<Counts>{},
                       BindBags().Arg<Buffer>().Ret<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER(kSizes, OnBags<Sizes>{}, BindBags().Arg<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER(kNumbers, Guarded<Numbers>{}, Bind().Arg<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER(kPut, OnBags<Put>{}, BindBags().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER(kMulti, Guarded<Multi>{},
                       BindIds().RemainingArgs().Ret<Buffer>().Attr<bool>("poison"));
XLA_FFI_DEFINE_HANDLER(kMultiTranspose, Guarded<MultiTranspose>{},
                       BindIds().Arg<Buffer>().RemainingRets());

}  // namespace

Handlers BagHandlers() {
  return {
      {"pool", kSum},
      {"pool_transpose", kSumGradient},
      {"row_dot", kDots},
      {"max_pool", kMax},
      {"pick_transpose", kMaxGradient},
      {"id_norms", kNorms},
      {"id_counts", kCounts},
      {"bag_sizes", kSizes},
      {"id_bags", kNumbers},
      {"put_rows", kPut},
      {"multi_take", kMulti},
      {"multi_take_transpose", kMultiTranspose},
  };
}

}  // namespace embag
