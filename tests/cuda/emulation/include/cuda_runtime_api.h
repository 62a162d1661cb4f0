// Stands in for CUDA's errors and streams.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <vector>

#define CUDART_VERSION 13000

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidConfiguration,
  cudaErrorNoKernelImageForDevice
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorInvalidValue) return "invalid argument";
  return error == cudaErrorInvalidConfiguration ? "invalid configuration argument"
                                                : "no kernel image is available";
}

inline cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13020;
  return cudaSuccess;
}

// The kernels have code for device 0 alone.
inline thread_local int current_device = 0;
inline cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return cudaSuccess;
}
inline cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}
struct cudaFuncAttributes {};
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) {
  return current_device == 0 ? cudaSuccess : cudaErrorNoKernelImageForDevice;
}

// Mapped memory has the same address on the host and on the device.
inline constexpr unsigned cudaHostRegisterPortable = 1, cudaHostRegisterMapped = 2;
inline cudaError_t cudaHostRegister(void*, size_t, unsigned) { return cudaSuccess; }
inline cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned) {
  *on_device = on_host;
  return cudaSuccess;
}
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  return cudaSuccess;
}

// The work runs only after the handler has returned, as it may on a GPU.
struct CUstream_st {
  std::vector<std::function<void()>> work;
  int launches = 0;  // the kernels and memsets that a GPU would have been given
};
using cudaStream_t = CUstream_st*;

inline cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  ++stream->launches;
  stream->work.push_back([=] { std::memset(data, value, bytes); });
  return cudaSuccess;
}
