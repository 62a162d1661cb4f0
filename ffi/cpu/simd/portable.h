// Vectors of any lane count, and conversions that need no particular instruction.
// Each instruction set's header specialises what it can do faster.
#pragma once

#include <cstdint>

#include "ffi/common/types.h"

namespace embag::EMBAG_ISA {

template <typename T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * N)));
};
template <typename T, int N>
using Vec = typename VectorOf<T, N>::Type;

template <typename V>
EMBAG_INLINE V LoadBytes(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename V>
EMBAG_INLINE void StoreBytes(V value, void* to) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <typename To, typename From>
EMBAG_INLINE To BitCast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return LoadBytes<To>(&value);
}

// Subtracting zero changes no value, not even -0, so this compiles to a plain broadcast.
template <typename V, typename T>
EMBAG_INLINE V Splat(T value) {
  return value - V{};
}

template <typename V>
EMBAG_INLINE V Sqrt(V value) {
  for (unsigned lane = 0; lane < sizeof value / sizeof value[0]; ++lane) {
    value[lane] = sizeof value[0] == 4 ? __builtin_sqrtf(value[lane]) : __builtin_sqrt(value[lane]);
  }
  return value;
}

template <int N>
EMBAG_INLINE Vec<int32_t, N> LoadBits8(const void* from) {
  const auto halves = __builtin_convertvector(LoadBytes<Vec<uint8_t, N>>(from), Vec<uint16_t, N>);
  return __builtin_convertvector(halves, Vec<int32_t, N>);
}

template <int N>
EMBAG_INLINE Vec<uint32_t, N> LoadBits16(const void* from) {
  return __builtin_convertvector(LoadBytes<Vec<uint16_t, N>>(from), Vec<uint32_t, N>);
}

template <int N>
EMBAG_INLINE void StoreBits16(Vec<uint32_t, N> bits, void* to) {
  StoreBytes(__builtin_convertvector(bits, Vec<uint16_t, N>), to);
}

template <int N>
EMBAG_INLINE Vec<float, N> Widen(const BFloat16* from) {
  return BitCast<Vec<float, N>>(LoadBits16<N>(from) << 16);
}

// Rounds to nearest, ties to even.
template <int N>
EMBAG_INLINE void Narrow(Vec<float, N> value, BFloat16* to) {
  const auto bits = BitCast<Vec<uint32_t, N>>(value);
  const auto rounded = bits + 0x7fff + ((bits >> 16) & 1);
  StoreBits16<N>((value == value ? rounded : bits | 0x400000) >> 16, to);
}

// XLA flushes subnormal floats to zero, so no step here may pass through one.
template <int N>
EMBAG_INLINE Vec<float, N> Widen(const Half* from) {
  using Bits = Vec<uint32_t, N>;
  const Bits half = LoadBits16<N>(from);
  const Bits magnitude = half & 0x7fff;
  const Bits normal = (magnitude << 13) + (112u << 23);
  const auto count = __builtin_convertvector(BitCast<Vec<int32_t, N>>(magnitude), Vec<float, N>);
  const Bits subnormal = BitCast<Bits>(count * 0x1p-24f);
  const Bits finite = magnitude < 0x400 ? subnormal : normal;
  const Bits bits = magnitude < 0x7c00 ? finite : normal | 0x7f800000;
  return BitCast<Vec<float, N>>(bits | ((half & 0x8000) << 16));
}

// Rounds to nearest, ties to even.
template <int N>
EMBAG_INLINE void Narrow(Vec<float, N> value, Half* to) {
  using Bits = Vec<uint32_t, N>;
  const Bits bits = BitCast<Bits>(value);
  const Bits magnitude = bits & 0x7fffffff;
  const Bits normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Floats just above 0.5 are 2^-24 apart, as subnormal float16s are, so adding 0.5 rounds for us.
  const Bits subnormal = BitCast<Bits>(BitCast<Vec<float, N>>(magnitude) + 0.5f) - 0x3f000000;
  const Bits finite = magnitude < (113u << 23) ? subnormal : normal;
  const Bits special = magnitude > 0x7f800000 ? Splat<Bits>(0x7e00u) : Splat<Bits>(0x7c00u);
  StoreBits16<N>((magnitude < (143u << 23) ? finite : special) | ((bits >> 16) & 0x8000), to);
}

}  // namespace embag::EMBAG_ISA
