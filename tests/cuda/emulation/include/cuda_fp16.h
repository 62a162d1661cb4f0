// Stands in for CUDA's float16 conversions, with those of the CPU kernels.
#pragma once

#include "tests/cuda/emulation/float16.h"

inline embag::Half __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(embag::Half value) { return value.bits; }
inline float __half2float(embag::Half value) { return emulation::Widen(value); }
inline embag::Half __float2half_rn(float value) {
  return {emulation::Narrow(value, embag::Float::kF16)};
}
inline embag::Half __double2half(double value) {
  return {emulation::Narrow(value, embag::Float::kF16)};
}
