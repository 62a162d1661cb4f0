// Stochastic rounding to the 16-bit types.
#pragma once

#include "ffi/common/arithmetic.h"
#include "ffi/cpu/simd/vector.h"

namespace embag::EMBAG_ISA {

// Stores one of the two neighbours of old + step, so that the expected value is that sum.
// `column` is the first lane's.
template <int N, typename Element>
EMBAG_INLINE void StoreUnbiased(Vec<float, N> old, Vec<float, N> step, uint32_t row_seed,
                                uint32_t column, Element* to) {
  using Bits = Vec<uint32_t, N>;
  using V = Vec<float, N>;
  const auto magnitude = [](V x) EMBAG_INLINE_LAMBDA {
    return BitCast<V>(BitCast<Bits>(x) & 0x7fffffff);
  };
  Element nearest[N], other[N];
  Narrow<N>(old + step, nearest);
  const V rounded = Widen<N>(nearest);
  // In this order the error keeps a step that is too small to change even a float32 sum.
  const V error = (old - rounded) + step;
  const Bits bits = LoadBits16<N>(nearest);
  const Bits towards_zero = (BitCast<Bits>(error) ^ BitCast<Bits>(rounded)) >> 31;
  const Bits other_bits = bits + 1 - 2 * towards_zero;
  StoreBits16<N>(other_bits, other);

  static constexpr uint32_t kLaneNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Bits noise = Draw(row_seed, column + LoadBytes<Bits>(kLaneNumbers)) >> 1;
  const V uniform = (__builtin_convertvector(BitCast<Vec<int32_t, N>>(noise), V) + 0.5f) * 0x1p-31f;
  const V gap = magnitude(Widen<N>(other) - rounded);
  StoreBits16<N>(uniform < magnitude(error) / gap ? other_bits : bits, to);
}

}  // namespace embag::EMBAG_ISA
