#include "ffi/cpu/handlers.h"

#include <new>
#include <stdexcept>
#include <utility>

#include "ffi/common/operands.h"
#include "ffi/cpu/ops/ops.h"
#include "xla/ffi/api/ffi.h"

namespace embag {
namespace {

namespace ffi = xla::ffi;
using Result = ffi::Result<Buffer>;

class XlaThreads final : public Threads {
 public:
  explicit XlaThreads(ffi::ThreadPool& pool) : pool_(pool) {}
  int64_t Count() const override { return pool_.num_threads(); }
  void Schedule(std::function<void()> work) override { pool_.Schedule(std::move(work)); }

 private:
  ffi::ThreadPool& pool_;
};

void* ScratchFor(const Bags& bags, Buffer scratch) {
  return Scratch(scratch, (bags.num_ids + 1) * kScratchBytesPerId);
}

void Sum(Threads& threads, const BagOperands& bags, Buffer table, Buffer weights, Buffer divisors,
         Result out, bool poison) {
  PoolSum(MakeSumJob(bags, table, weights, divisors, *out, poison), threads);
}

void Max(Threads& threads, const BagOperands& bags, Buffer table, Buffer weights, Result out,
         Result winners, bool poison) {
  PoolMax(MakeMaxJob(bags, table, weights, *out, *winners, poison), threads);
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

void Counts(Threads&, const BagOperands& bags, Buffer height, Result out, Result scratch) {
  const CountJob job = MakeIdCountJob(bags, height, *out);
  IdCounts(job, ScratchFor(job.bags, *scratch));
}

void Sizes(Threads&, const BagOperands& bags, Buffer height, Result out) {
  BagSizes(MakeBagSizeJob(bags, height, *out));
}

// The start of every binding: what Guarded turns into Threads and BagOperands.
auto BindBags() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<Buffer>()
      .Arg<Buffer>()
      .Attr<bool>("has_padding")
      .Attr<int64_t>("padding");
}

// An exception that reached XLA would end the process.
template <auto kOperation>
struct Guarded {
  template <typename... Rest>
  ffi::Error operator()(ffi::ThreadPool pool, Buffer ids, Buffer offsets, bool has_padding,
                        int64_t padding, Rest... rest) const {
    try {
      XlaThreads threads(pool);
      kOperation(threads, BagOperands{ids, offsets, has_padding, padding}, rest...);
      return ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return ffi::Error::InvalidArgument(std::string("jax_embag: ") + error.what());
    } catch (const std::bad_alloc&) {
      return {ffi::ErrorCode::kResourceExhausted, "jax_embag: out of memory for partial sums"};
    } catch (const std::exception& error) {
      return ffi::Error::Internal(std::string("jax_embag: ") + error.what());
    }
  }
};

XLA_FFI_DEFINE_HANDLER(
    kSum, Guarded<Sum>{},
    BindBags().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Attr<bool>("poison"));
XLA_FFI_DEFINE_HANDLER(
    kMax, Guarded<Max>{},
    BindBags().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Ret<Buffer>().Attr<bool>("poison"));
XLA_FFI_DEFINE_HANDLER(
    kSumGradient, Guarded<SumGradient>{},
    BindBags().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER(kMaxGradient, Guarded<MaxGradient>{},
                       BindBags().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER(kDots, Guarded<Dots>{},
                       BindBags().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER(kNorms, Guarded<Norms>{},
                       BindBags().Arg<Buffer>().Ret<Buffer>().Attr<double>("p"));
XLA_FFI_DEFINE_HANDLER(kCounts, Guarded<Counts>{},
                       BindBags().Arg<Buffer>().Ret<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER(kSizes, Guarded<Sizes>{}, BindBags().Arg<Buffer>().Ret<Buffer>());

}  // namespace

std::map<std::string, XLA_FFI_Handler*> CpuHandlers() {
  return {
      {"jax_embag_pool", kSum},
      {"jax_embag_pool_transpose", kSumGradient},
      {"jax_embag_row_dot", kDots},
      {"jax_embag_max_pool", kMax},
      {"jax_embag_pick_transpose", kMaxGradient},
      {"jax_embag_id_norms", kNorms},
      {"jax_embag_id_counts", kCounts},
      {"jax_embag_bag_sizes", kSizes},
  };
}

}  // namespace embag
