// Any processor: 16-byte vectors, which the compiler maps to whatever the baseline offers.
#pragma once

#include "ffi/cpu/simd/portable.h"

namespace embag::EMBAG_ISA {

inline constexpr int kVectorBytes = 16;
inline constexpr int kRegisters = 16;

}  // namespace embag::EMBAG_ISA
