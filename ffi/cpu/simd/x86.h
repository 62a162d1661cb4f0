// The conversions and square roots, on four and eight lanes, that AVX2 and AVX-512 share.
#pragma once

#include <immintrin.h>

#include "ffi/cpu/simd/portable.h"

namespace embag::EMBAG_ISA {

template <>
EMBAG_INLINE Vec<float, 8> Sqrt(Vec<float, 8> value) {
  return _mm256_sqrt_ps(value);
}

template <>
EMBAG_INLINE Vec<float, 4> Sqrt(Vec<float, 4> value) {
  return _mm_sqrt_ps(value);
}

template <>
EMBAG_INLINE Vec<double, 4> Sqrt(Vec<double, 4> value) {
  return _mm256_sqrt_pd(value);
}

template <>
EMBAG_INLINE Vec<int32_t, 8> LoadBits8<8>(const void* from) {
  return BitCast<Vec<int32_t, 8>>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}

template <>
EMBAG_INLINE Vec<int32_t, 4> LoadBits8<4>(const void* from) {
  return BitCast<Vec<int32_t, 4>>(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(LoadBytes<int32_t>(from))));
}

template <>
EMBAG_INLINE Vec<uint32_t, 8> LoadBits16<8>(const void* from) {
  return BitCast<Vec<uint32_t, 8>>(_mm256_cvtepu16_epi32(LoadBytes<__m128i>(from)));
}

template <>
EMBAG_INLINE Vec<uint32_t, 4> LoadBits16<4>(const void* from) {
  return BitCast<Vec<uint32_t, 4>>(_mm_cvtepu16_epi32(_mm_loadu_si64(from)));
}

template <>
EMBAG_INLINE Vec<float, 8> Widen<8>(const Half* from) {
  return _mm256_cvtph_ps(LoadBytes<__m128i>(from));
}

template <>
EMBAG_INLINE Vec<float, 4> Widen<4>(const Half* from) {
  return _mm_cvtph_ps(_mm_loadu_si64(from));
}

template <>
EMBAG_INLINE void Narrow<8>(Vec<float, 8> value, Half* to) {
  StoreBytes(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT), to);
}

}  // namespace embag::EMBAG_ISA
