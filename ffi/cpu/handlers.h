// The XLA FFI handlers of the CPU back end.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "xla/ffi/api/c_api.h"

namespace embag {

struct Target {
  XLA_FFI_Handler* handler;
  int64_t scratch_bytes_per_id;  // 0 if its results do not end with scratch
};

// By the kernel's name.
std::map<std::string, Target> Targets();

}  // namespace embag
