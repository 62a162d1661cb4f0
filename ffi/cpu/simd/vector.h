// The header that kernels include: the instruction set being compiled, and loads of any type.
#pragma once

#include <type_traits>

#include EMBAG_ISA_HEADER

#define EMBAG_UNROLL _Pragma("GCC unroll 16")
#define EMBAG_INLINE_LAMBDA __attribute__((always_inline))

namespace embag::EMBAG_ISA {

template <typename Sum>
inline constexpr int kFullLanes = kVectorBytes / sizeof(Sum);

// Loads N elements and converts them to Sum, the type that sums run in.
template <typename Sum, int N, typename T>
EMBAG_INLINE Vec<Sum, N> Load(const T* from) {
  if constexpr (std::is_floating_point_v<T>) {
    return __builtin_convertvector(LoadBytes<Vec<T, N>>(from), Vec<Sum, N>);
  } else {
    return __builtin_convertvector(Widen<N>(from), Vec<Sum, N>);
  }
}

// The type of a running sum of N lanes. For one lane it is a scalar, because GCC would keep a
// one-lane vector in memory and not in a register.
template <typename T, int N>
using Carried = std::conditional_t<N == 1, T, Vec<T, N>>;

// Integers as wide as Sum, which is what a comparison of two Vec<Sum, N> gives.
template <typename Sum>
using LaneInt = std::conditional_t<sizeof(Sum) == 4, int32_t, int64_t>;

template <typename Sum, int N>
EMBAG_INLINE Carried<LaneInt<Sum>, N> LoadLaneInts(const int32_t* from) {
  const auto wide = __builtin_convertvector(LoadBytes<Vec<int32_t, N>>(from), Vec<LaneInt<Sum>, N>);
  return BitCast<Carried<LaneInt<Sum>, N>>(wide);
}

// Reduces a vector to one number, by folding its halves together repeatedly. `fold` must accept two
// vectors of any lane count.
template <typename T, int N, typename Fold>
EMBAG_INLINE T FoldLanes(Vec<T, N> value, Fold fold) {
  if constexpr (N == 1) {
    return value[0];
  } else {
    struct Halves {
      Vec<T, N / 2> low, high;
    };
    const auto halves = BitCast<Halves>(value);
    return FoldLanes<T, N / 2>(fold(halves.low, halves.high), fold);
  }
}

}  // namespace embag::EMBAG_ISA
