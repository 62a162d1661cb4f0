// The XLA FFI handlers of the CPU back end.
#pragma once

#include <map>
#include <string>

#include "xla/ffi/api/c_api.h"

namespace embag {

// By the kernel's name.
using Handlers = std::map<std::string, XLA_FFI_Handler*>;

Handlers BagHandlers();
Handlers RunHandlers();

}  // namespace embag
