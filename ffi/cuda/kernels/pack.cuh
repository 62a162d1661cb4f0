// A pack: the neighbouring elements of a row that one thread loads, converts and stores together.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "ffi/common/types.h"

#define EMBAG_DEVICE __device__ __forceinline__
#define EMBAG_UNROLL _Pragma("unroll")

namespace embag::cuda {

inline constexpr int kLoadBytes = 16;  // the widest load that every architecture has

template <typename T, int N>
struct alignas(sizeof(T) * N < kLoadBytes ? sizeof(T) * N : kLoadBytes) Pack {
  T lanes[N];

  EMBAG_DEVICE T& operator[](int lane) { return lanes[lane]; }
  EMBAG_DEVICE const T& operator[](int lane) const { return lanes[lane]; }
};

// Packs are loaded and stored as these types, because nvcc may split the copy of any other struct.
template <int kBytes>
using Word = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

// The address must be aligned as T is.
template <typename T>
EMBAG_DEVICE T Read(const void* from) {
  using W = Word<alignof(T)>;
  W words[sizeof(T) / sizeof(W)];
  EMBAG_UNROLL for (unsigned i = 0; i < sizeof(T) / sizeof(W); ++i) {
    words[i] = static_cast<const W*>(from)[i];
  }
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

template <typename T>
EMBAG_DEVICE void Write(const T& value, void* to) {
  using W = Word<alignof(T)>;
  W words[sizeof(T) / sizeof(W)];
  memcpy(words, &value, sizeof(T));
  EMBAG_UNROLL for (unsigned i = 0; i < sizeof(T) / sizeof(W); ++i) static_cast<W*>(to)[i] =
      words[i];
}

template <typename T, int N>
EMBAG_DEVICE Pack<T, N> ReadAt(const DenseView& matrix, uint32_t row, uint32_t column) {
  return Read<Pack<T, N>>(static_cast<const T*>(matrix.data) + row * matrix.stride + column);
}

template <typename T, int N>
EMBAG_DEVICE void WriteAt(const Pack<T, N>& pack, const DenseView& matrix, uint32_t row,
                          uint32_t column) {
  Write(pack, static_cast<T*>(matrix.data) + row * matrix.stride + column);
}

// Rounds once, to nearest.
template <typename To, typename From>
EMBAG_DEVICE To Convert(From value) {
  if constexpr (std::is_same_v<From, Half>) {
    return __half2float(__ushort_as_half(value.bits));
  } else if constexpr (std::is_same_v<From, BFloat16>) {
    return __bfloat162float(__ushort_as_bfloat16(value.bits));
  } else if constexpr (std::is_same_v<To, Half>) {
    return {__half_as_ushort(sizeof(From) == 8 ? __double2half(value) : __float2half_rn(value))};
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return {__bfloat16_as_ushort(sizeof(From) == 8 ? __double2bfloat16(value)
                                                   : __float2bfloat16_rn(value))};
  } else {
    return static_cast<To>(value);
  }
}

template <typename To, typename From, int N>
EMBAG_DEVICE Pack<To, N> ConvertAll(const Pack<From, N>& pack) {
  Pack<To, N> converted;
  EMBAG_UNROLL for (int lane = 0; lane < N; ++lane) converted[lane] = Convert<To>(pack[lane]);
  return converted;
}

// Writes sums in out's type. That is a run-time branch, so kernels are not compiled for each type.
template <typename Sum, int N>
EMBAG_DEVICE void WriteConverted(const Pack<Sum, N>& sums, const DenseView& out, uint32_t row,
                                 uint32_t column) {
  if (SizeOf(out.type) == sizeof(Sum)) {
    WriteAt(sums, out, row, column);
  } else if (out.type == Float::kF16) {
    WriteAt(ConvertAll<Half>(sums), out, row, column);
  } else if (out.type == Float::kBF16) {
    WriteAt(ConvertAll<BFloat16>(sums), out, row, column);
  } else if constexpr (sizeof(Sum) == 8) {
    WriteAt(ConvertAll<float>(sums), out, row, column);
  }
}

template <typename Sum, int N>
EMBAG_DEVICE Pack<Sum, N> NaNs() {
  Pack<Sum, N> pack;
  EMBAG_UNROLL for (int lane = 0; lane < N; ++lane) pack[lane] = NAN;
  return pack;
}

}  // namespace embag::cuda
