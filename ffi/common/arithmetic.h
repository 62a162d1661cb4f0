// The optimizers' arithmetic on one element, or on a vector of them.
// jax_embag/_backends/arithmetic.py has the same in JAX.
#pragma once

#include <cstdint>

#include "ffi/common/types.h"

namespace embag {

// A rule's fields are the job's constants, in order. Step moves the state and returns the step.
template <typename T>
struct AdagradRule {
  static constexpr int kStates = 1;
  T eps;

  template <typename V, typename Root>
  EMBAG_INLINE V Step(V gradient, V (&state)[kStates], Root root) const {
    state[0] += gradient * gradient;
    return (state[0] > 0 ? 1 / root(state[0] + eps) : V{}) * gradient;
  }
};

template <typename T>
struct AdamRule {
  static constexpr int kStates = 2;
  T b1, rest1, unbias1;  // rest is 1 - b, and unbias is 1 / (1 - b^step)
  T b2, rest2, unbias2;
  T eps;

  template <typename V, typename Root>
  EMBAG_INLINE V Step(V gradient, V (&state)[kStates], Root root) const {
    state[0] = b1 * state[0] + rest1 * gradient;
    state[1] = b2 * state[1] + rest2 * (gradient * gradient);
    return state[0] * unbias1 / (root(state[1] * unbias2) + eps);
  }
};

// A bijection on 32 bits in which every input bit flips each output bit about half the time. The
// shifts and multipliers are those of MurmurHash3's finalizer.
template <typename Bits>
EMBAG_INLINE Bits Scramble(Bits bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
  return bits ^ (bits >> 16);
}

// Random bits that follow from a seed and a counter alone, so from no order of work.
template <typename Bits>
EMBAG_INLINE Bits Draw(uint32_t seed, Bits counter) {
  return Scramble(seed + (counter + 1u) * 0x9e3779b9u);
}

}  // namespace embag
