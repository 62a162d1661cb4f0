// The XLA FFI handlers of the CPU back end.
#pragma once

#include <map>
#include <string>

#include "xla/ffi/api/c_api.h"

namespace embag {

// By the name of the custom call that each serves.
using Handlers = std::map<std::string, XLA_FFI_Handler*>;

Handlers BagHandlers();
Handlers RunHandlers();

}  // namespace embag
