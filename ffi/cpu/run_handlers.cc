// The handlers of row-sparse gradients and their updates.
#include "ffi/common/run_operands.h"
#include "ffi/cpu/binding.h"
#include "ffi/cpu/handlers.h"
#include "ffi/cpu/memory.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

void Sort(Threads& threads, const Buffers& operands, Buffers results) {
  const Buffer scratch = PopScratch(results);
  const SortJob job = MakeSortJob(operands, results);
  SortEntries(job, Scratch(scratch, (job.entries.size + 1) * kSortScratchBytesPerId), threads);
}

template <Action kAction>
void Consume(Threads& threads, const Buffers& operands, const Buffers& results) {
  const RunJob job = MakeRunJob(kAction, operands, results);
  const TableVisit visits[] = {TableVisit(job.tables[0]), TableVisit(job.tables[1])};
  ConsumeRuns(job, threads);
}

void AddUp(Threads& threads, const Buffers& operands, const Buffers& results) {
  const AccumulateJob job = MakeAccumulateJob(operands, results);
  const TableVisit visit(job.totals);
  Accumulate(job, threads);
}

// Gives 1. XLA cannot know that it ignores its operands, and so runs it after all of them.
void After(Threads&, ffi::RemainingArgs, ffi::ResultBufferR0<ffi::F32> one) {
  *one->typed_data() = 1;
}

template <auto kOperation>
void OnLists(Threads& threads, ffi::RemainingArgs args, ffi::RemainingRets rets) {
  kOperation(threads, BuffersOf(args), BuffersOf(rets));
}

template <auto kOperation>
XLA_FFI_Handler* ListHandler() {
  XLA_FFI_DEFINE_HANDLER(kHandler, Guarded<OnLists<kOperation>>{},
                         Bind().RemainingArgs().RemainingRets());
  return kHandler;
}

XLA_FFI_DEFINE_HANDLER(kAfter, Guarded<After>{},
                       Bind().RemainingArgs().Ret<ffi::BufferR0<ffi::F32>>());

}  // namespace

Handlers RunHandlers() {
  return {
      {"sort", ListHandler<Sort>()},
      {"run_norms", ListHandler<Consume<Action::kNorms>>()},
      {"run_sums", ListHandler<Consume<Action::kSums>>()},
      {"add_runs", ListHandler<Consume<Action::kAdd>>()},
      {"adagrad", ListHandler<Consume<Action::kAdagrad>>()},
      {"adam", ListHandler<Consume<Action::kAdam>>()},
      {"accumulate", ListHandler<AddUp>()},
      {"after", kAfter},
  };
}

}  // namespace embag
