#include "ffi/cuda/mailbox.h"

#include <cuda_runtime_api.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace embag::cuda {
namespace {

// The memory is the module's and not CUDA's, so the thread can read it while the process exits.
constexpr int kMailboxes = 32;
alignas(4096) Mailbox mailboxes[kMailboxes];

void Deliver() {
  for (Mailbox& mailbox : mailboxes) {
    if (!mailbox.is_full) continue;
    std::atomic_thread_fence(std::memory_order_acquire);
    Report(mailbox.fault, mailbox.for_gradient);
    std::atomic_thread_fence(std::memory_order_release);
    mailbox.is_full = 0;
  }
}

bool StartDelivery() {
  // XLA may be recording this thread's launches, and in that mode CUDA refuses to map memory.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t status = cudaHostRegister(mailboxes, sizeof mailboxes,
                                              cudaHostRegisterPortable | cudaHostRegisterMapped);
  cudaThreadExchangeStreamCaptureMode(&mode);
  if (status != cudaSuccess) {
    std::fprintf(stderr, "jax_embag: bad ids on the GPU cannot be printed (%s).\n",
                 cudaGetErrorString(status));
    return false;
  }
  std::thread([] {
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(100))) Deliver();
  }).detach();
  std::atexit(Deliver);
  return true;
}

}  // namespace

Mailbox* CurrentMailbox() {
  static const bool is_mapped = StartDelivery();
  int device = 0;
  void* mapped = nullptr;
  if (is_mapped && cudaGetDevice(&device) == cudaSuccess &&
      cudaHostGetDevicePointer(&mapped, mailboxes, 0) == cudaSuccess) {
    return static_cast<Mailbox*>(mapped) + device % kMailboxes;
  }
  cudaGetLastError();  // Otherwise CUB would report it, in a later call.
  return nullptr;
}

}  // namespace embag::cuda
