// Stands in for CUDA's errors and streams.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <vector>

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidConfiguration };

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidValue ? "invalid argument" : "invalid configuration argument";
}

// The work runs only after the handler has returned, as it may on a GPU.
struct CUstream_st {
  std::vector<std::function<void()>> work;
};
using cudaStream_t = CUstream_st*;

inline cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  stream->work.push_back([=] { std::memset(data, value, bytes); });
  return cudaSuccess;
}
