// Chooses among the instruction sets that the kernels were compiled for.
#pragma once

#include <string>
#include <vector>

#include "ffi/cpu/kernels/kernels.h"

namespace embag {

// The sets that this processor can run, slowest first. The last is active by default.
std::vector<std::string> AvailableIsas();
std::string ActiveIsa();
const Kernels& ActiveKernels();

// Throws std::invalid_argument unless the name is available.
void SelectIsa(const std::string& name);

}  // namespace embag
