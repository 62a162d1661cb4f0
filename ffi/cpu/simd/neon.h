// NEON on 64-bit Arm.
#pragma once

#include <arm_neon.h>

#include "ffi/cpu/simd/portable.h"

namespace embag::EMBAG_ISA {

inline constexpr int kVectorBytes = 16;
inline constexpr int kRegisters = 32;

template <>
EMBAG_INLINE Vec<float, 4> Sqrt(Vec<float, 4> value) {
  return BitCast<Vec<float, 4>>(vsqrtq_f32(BitCast<float32x4_t>(value)));
}

template <>
EMBAG_INLINE Vec<float, 4> Widen<4>(const BFloat16* from) {
  return BitCast<Vec<float, 4>>(vshll_n_u16(LoadBytes<uint16x4_t>(from), 16));
}

template <>
EMBAG_INLINE Vec<float, 4> Widen<4>(const Half* from) {
  return BitCast<Vec<float, 4>>(vcvt_f32_f16(LoadBytes<float16x4_t>(from)));
}

template <>
EMBAG_INLINE void Narrow<4>(Vec<float, 4> value, Half* to) {
  StoreBytes(vcvt_f16_f32(BitCast<float32x4_t>(value)), to);
}

}  // namespace embag::EMBAG_ISA
