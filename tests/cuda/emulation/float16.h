// Conversions of one 16-bit float.
#pragma once

#include "ffi/common/types.h"

namespace emulation {

float Widen(embag::Half value);
float Widen(embag::BFloat16 value);
uint16_t Narrow(double value, embag::Float type);

}  // namespace emulation
