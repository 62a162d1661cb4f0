// Finds bad ids and offsets, with a thread for each. The first thread to find one reports it.
#include "ffi/cuda/kernels/launch.cuh"
#include "ffi/cuda/mailbox.h"
#include "ffi/cuda/ops/ops.h"

namespace embag::cuda {
namespace {

// The checks that share a launch.
struct CheckGroup {
  static constexpr int kMost = 40;  // A kernel's parameters may take 4 KB.

  IdCheck checks[kMost];
  int64_t first_thread[kMost + 1] = {};
  int count = 0;

  void Add(const IdCheck& check) {
    checks[count] = check;
    first_thread[count + 1] = first_thread[count] + std::max(check.num_ids, check.num_offsets);
    ++count;
  }
};

void Run(const CheckGroup group, bool for_gradient, int32_t* is_bad, Mailbox* mailbox, Call& call) {
  ForEach(call, group.first_thread[group.count], [=] __device__(int64_t thread) {
    const auto found = [&](const Fault& fault) {
      if (atomicOr(is_bad, 1) != 0 || !mailbox || mailbox->is_full) return;
      mailbox->fault = fault;
      mailbox->for_gradient = for_gradient;
      __threadfence_system();
      mailbox->is_full = 1;
    };
    const int64_t index =
        FirstOf(group.count, [&](int64_t k) { return group.first_thread[k + 1] > thread; });
    const IdCheck& check = group.checks[index];
    const uint32_t i = thread - group.first_thread[index];
    if (i < check.num_offsets) check.CheckOffset(i, found);
    if (i < check.num_ids) check.CheckId(i, found);
  });
}

}  // namespace

void CheckIds(const CheckJob& job, Call& call) {
  call.Clear(job.is_bad, sizeof *job.is_bad);
  Mailbox* mailbox = CurrentMailbox();
  for (auto next = job.checks.begin(); next != job.checks.end();) {
    CheckGroup group;
    while (next != job.checks.end() && group.count < CheckGroup::kMost) group.Add(*next++);
    Run(group, job.for_gradient, job.is_bad, mailbox, call);
  }
}

}  // namespace embag::cuda
