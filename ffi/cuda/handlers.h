// The XLA FFI handlers of the CUDA back end.
#pragma once

#include <map>
#include <string>

#include "ffi/cuda/scratch.h"
#include "xla/ffi/api/c_api.h"

namespace embag::cuda {

// It takes the operands and attributes of its namesake on the CPU. Its last result is scratch.
struct Target {
  XLA_FFI_Handler* handler;
  ScratchNeed scratch;
};

// By the kernel's name.
std::map<std::string, Target> Targets();

}  // namespace embag::cuda
