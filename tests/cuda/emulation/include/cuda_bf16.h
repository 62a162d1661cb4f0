// Stands in for CUDA's bfloat16 conversions, with those of the CPU kernels.
#pragma once

#include "tests/cuda/emulation/float16.h"

inline embag::BFloat16 __ushort_as_bfloat16(uint16_t bits) { return {bits}; }
inline uint16_t __bfloat16_as_ushort(embag::BFloat16 value) { return value.bits; }
inline float __bfloat162float(embag::BFloat16 value) { return emulation::Widen(value); }
inline embag::BFloat16 __float2bfloat16_rn(float value) {
  return {emulation::Narrow(value, embag::Float::kBF16)};
}
inline embag::BFloat16 __double2bfloat16(double value) {
  return {emulation::Narrow(value, embag::Float::kBF16)};
}
