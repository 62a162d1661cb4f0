// Stands in for the part of CUDA C++ that the kernels use.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <tuple>
#include <type_traits>
#include <utility>

#include "tests/cuda/emulation/grid.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(threads, blocks)
#define __shared__ static  // One block runs at a time.

// UBSan checks these alignments, as a GPU does.
struct alignas(8) uint2 {
  uint32_t words[2];
};
struct alignas(16) uint4 {
  uint32_t words[4];
};

using emulation::blockDim, emulation::blockIdx, emulation::dim3, emulation::threadIdx;

inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline void __syncthreads() { emulation::Barrier(); }

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulation::ShuffleXor(mask, bits, distance);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Threads take turns only at barriers and shuffles.
inline int32_t atomicOr(int32_t* word, int32_t bits) { return std::exchange(*word, *word | bits); }
inline void __threadfence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((std::is_trivially_copy_constructible_v<Parameters> && ...));
  static_assert((sizeof(Parameters) + ...) <= 4096, "a kernel's parameters may take 4 KB");
  const dim3 grid = config->gridDim, block = config->blockDim;
  const uint64_t threads = uint64_t{block.x} * block.y;
  if (grid.x == 0 || grid.x > INT32_MAX || grid.y != 1 || threads == 0 || threads > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  const std::function<void()> body = [=] { kernel(arguments...); };
  ++config->stream->launches;
  config->stream->work.push_back([=] { emulation::RunGrid(grid.x, block, body); });
  return cudaSuccess;
}
