// AVX2 with FMA and F16C.
#pragma once

#include "ffi/cpu/simd/x86.h"

namespace embag::EMBAG_ISA {

inline constexpr int kVectorBytes = 32;
inline constexpr int kRegisters = 16;

}  // namespace embag::EMBAG_ISA
