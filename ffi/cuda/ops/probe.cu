// Finds out whether a GPU can run this module's code, before a program depends on it.
#include <future>

#include "ffi/cuda/kernels/launch.cuh"
#include "ffi/cuda/mailbox.h"
#include "ffi/cuda/ops/ops.h"

namespace embag::cuda {
namespace {

// It is compiled for the same GPUs as every other kernel, and is never launched.
__global__ void ProbeKernel() {}

std::string VersionText(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

std::string ProbeOnThisThread(int device) {
  // Asking for a kernel's attributes makes the driver load it, or compile it from PTX.
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, ProbeKernel);
  if (status == cudaSuccess) {
    // This maps the host memory in which kernels report a bad id. That may wait for the GPU, so it
    // is done here and not in the middle of a program.
    CurrentMailbox();
    return "";
  }
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return std::string(cudaGetErrorString(status)) + " (the kernels were built with CUDA " +
         VersionText(CUDART_VERSION) + ", and the driver supports " + VersionText(driver) + ")";
}

}  // namespace

// Probes on a new thread, to leave the calling thread's current device and last error unchanged.
std::string ProbeDevice(int device) {
  return std::async(std::launch::async, ProbeOnThisThread, device).get();
}

}  // namespace embag::cuda
