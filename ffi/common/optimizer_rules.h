// The optimizers' arithmetic on one element, or on a vector of them.
// jax_embag/_primitives/optimizer_step.py has the same in JAX.
#pragma once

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
  T b1, one_minus_b1, correction1;  // A correction is 1 / (1 - b^step).
  T b2, one_minus_b2, correction2;
  T eps;

  template <typename V, typename Root>
  EMBAG_INLINE V Step(V gradient, V (&state)[kStates], Root root) const {
    state[0] = b1 * state[0] + one_minus_b1 * gradient;
    state[1] = b2 * state[1] + one_minus_b2 * (gradient * gradient);
    return state[0] * correction1 / (root(state[1] * correction2) + eps);
  }
};

// Its state is one total for each row. Step takes the norm of the row's gradient, and returns the
// factor that turns that gradient into the step.
template <typename T>
struct RowwiseAdagradRule {
  T eps;
  T width;

  template <typename Root>
  EMBAG_INLINE T Step(T norm, T& total, Root root) const {
    total += norm * norm / width;
    const T divisor = root(total) + eps;
    return divisor == 0 ? 0 : 1 / divisor;
  }
};

}  // namespace embag
