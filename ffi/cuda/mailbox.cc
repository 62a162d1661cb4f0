#include "ffi/cuda/mailbox.h"

#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <thread>

namespace embag::cuda {
namespace {

constexpr int kMailboxes = 32;
constexpr size_t kBytes = kMailboxes * sizeof(Mailbox);

// This memory comes from mmap and not from CUDA, so the thread can still read it while the process
// exits. It is a shared mapping, because after a fork Linux could move a private page away from the
// address that the GPU writes to.
Mailbox* mailboxes = nullptr;
pid_t owner = 0;

void Deliver() {
  if (getpid() != owner) return;  // A forked child is exiting.
  for (int device = 0; device < kMailboxes; ++device) {
    Mailbox& mailbox = mailboxes[device];
    if (!mailbox.is_full) continue;
    std::atomic_thread_fence(std::memory_order_acquire);
    Report(mailbox.fault, mailbox.for_gradient);
    std::atomic_thread_fence(std::memory_order_release);
    mailbox.is_full = 0;
  }
}

bool StartDelivery() {
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  mailboxes = static_cast<Mailbox*>(memory);
  owner = getpid();

  // XLA may be recording this thread's launches, and in that mode CUDA refuses to map memory.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t status =
      cudaHostRegister(mailboxes, kBytes, cudaHostRegisterPortable | cudaHostRegisterMapped);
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
