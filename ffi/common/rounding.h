// Stochastic rounding to the 16-bit types, on one element or on a vector of them.
// jax_embag/_base/rounding_noise.py gives the same bits in JAX.
#pragma once

#include <cstdint>

#include "ffi/common/types.h"

namespace embag {

// A bijection on 32 bits in which every input bit flips each output bit about half the time. The
// shifts and multipliers are those of MurmurHash3's finalizer.
template <typename Bits>
EMBAG_INLINE Bits Scramble(Bits bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
  return bits ^ (bits >> 16);
}

// Returns random bits that depend only on the seed and the counter, and not on the order of work.
template <typename Bits>
EMBAG_INLINE Bits Draw(uint32_t seed, Bits counter) {
  return Scramble(seed + (counter + 1u) * 0x9e3779b9u);
}

// Rounds old + step up or down to a 16-bit float, at random, so that the expected result is the
// exact sum. Returns the result's bits. Each back end supplies the conversions between Floats and
// Bits (uint32):
//
//   Round(floats)   the bits of the nearest 16-bit value     Decode(bits)   that value
//   BitsOf(floats)  the bits of a float32                    FloatOf(bits)  that float32
//   Count(bits)     an integer below 2^31, as a float
template <typename Conversions, typename Floats, typename Bits>
EMBAG_INLINE Bits RoundStochastically(Floats old, Floats step, Bits noise) {
  using C = Conversions;
  const Bits nearest = C::Round(old + step);
  const Floats rounded = C::Decode(nearest);
  // Subtracting first preserves a step that is too small to change even a float32 sum.
  const Floats error = (old - rounded) + step;
  const Bits towards_zero = (C::BitsOf(error) ^ C::BitsOf(rounded)) >> 31;
  const Bits other = nearest + 1 - 2 * towards_zero;
  const Floats odds = C::FloatOf(C::BitsOf(error / (C::Decode(other) - rounded)) & 0x7fffffff);
  return (C::Count(noise >> 1) + 0.5f) * 0x1p-31f < odds ? other : nearest;
}

}  // namespace embag
