// AVX-512's vectors and registers without its instructions, so that its shapes run anywhere.
#pragma once

#include "ffi/cpu/simd/portable.h"

namespace embag::EMBAG_ISA {

inline constexpr int kVectorBytes = 64;
inline constexpr int kRegisters = 32;

}  // namespace embag::EMBAG_ISA
