// What an operation gets in addition to its job: XLA's stream, and scratch memory on the device.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace embag::cuda {

inline void Check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise CUB would report it again, in a later call.
  throw std::runtime_error(std::string("CUDA failed to ") + action + ": " +
                           cudaGetErrorString(status));
}

// Work is only ever queued on the stream, so the host reads no operand and waits for nothing. The
// scratch is a result of the call, which XLA keeps until that work is done. Take hands it out piece
// by piece. To free pieces again, take them from a copy of the Call: the original then reuses that
// memory, which is safe because the stream runs its work in order.
class Call {
 public:
  static constexpr int64_t kAlignment = 256;

  Call(cudaStream_t stream, void* scratch, int64_t bytes)
      : stream_(stream), next_(reinterpret_cast<uintptr_t>(scratch)), end_(next_ + bytes) {}

  cudaStream_t stream() const { return stream_; }

  template <typename T>
  T* Take(int64_t count) {
    const uintptr_t start = (next_ + kAlignment - 1) / kAlignment * kAlignment;
    next_ = start + count * sizeof(T);
    if (next_ > end_) throw std::invalid_argument("the scratch buffer must be large enough");
    return reinterpret_cast<T*>(start);
  }

  void Clear(void* data, int64_t bytes) const {
    if (bytes > 0) Check(cudaMemsetAsync(data, 0, bytes, stream_), "clear an array");
  }

 private:
  cudaStream_t stream_;
  uintptr_t next_;
  uintptr_t end_;
};

}  // namespace embag::cuda
