// The optimizers' arithmetic, shared by the CPU and CUDA. Both back ends compile each rule in
// `Rules` into their step, so a new optimizer needs no other C++. Its Python side repeats it in
// JAX.
//
// A rule turns a row's gradient into that row's step. It is a struct template over the float type
// T, whose fields are its constants, in the order that Python sends them. It has a kName, and one
// or both of these parts. The row's step is their product.
//
//   Step       takes an element of the gradient, updates that element's kStates states, and returns
//              its step. Without it, the step is the gradient.
//   RowFactor  takes the mean square of the row's gradient, updates the row's one state, and
//              returns a factor for the whole row.
//
// V may be a vector, so choose with `?:` and not with `if`.
#pragma once

#include <string_view>
#include <tuple>

#include "ffi/common/types.h"

namespace embag {

struct RuleDefaults {
  static constexpr int kStates = 0;
  static constexpr bool kHasRowState = false;
  static constexpr bool kReadsParameter = false;  // whether Step uses its `parameter`
};

struct IdentityRule : RuleDefaults {
  static constexpr const char* kName = "identity";
};

// Stores each row's gradient as its state, which is how multi_steps holds a micro-batch.
struct HoldRule : RuleDefaults {
  static constexpr const char* kName = "hold";
  static constexpr int kStates = 1;

  template <typename V, typename Sqrt>
  EMBAG_INLINE V Step(V gradient, V /*parameter*/, V (&state)[kStates], Sqrt) const {
    return state[0] = gradient;
  }
};

template <typename T>
struct AdagradRule : RuleDefaults {
  static constexpr const char* kName = "adagrad";
  static constexpr int kStates = 1;  // the sum of squares
  T eps;

  template <typename V, typename Sqrt>
  EMBAG_INLINE V Step(V gradient, V /*parameter*/, V (&state)[kStates], Sqrt sqrt) const {
    state[0] += gradient * gradient;
    return (state[0] > 0 ? 1 / sqrt(state[0] + eps) : V{}) * gradient;
  }
};

template <typename T>
struct RowwiseAdagradRule : RuleDefaults {
  static constexpr const char* kName = "rowwise_adagrad";
  static constexpr bool kHasRowState = true;  // the sum of the mean squares
  T eps;

  template <typename V, typename Sqrt>
  EMBAG_INLINE V RowFactor(V mean_square, V& state, Sqrt sqrt) const {
    state += mean_square;
    const V divisor = sqrt(state) + eps;
    return divisor == 0 ? V{} : 1 / divisor;
  }
};

// The constants of one of Adam's running means.
template <typename T>
struct Moment {
  T decay, one_minus_decay, correction;  // The correction is 1 / (1 - decay^step).

  // Moves the mean towards `value`, and returns it without its bias.
  template <typename V>
  EMBAG_INLINE V Update(V& mean, V value) const {
    mean = decay * mean + one_minus_decay * value;
    return mean * correction;
  }
};

template <typename T>
struct AdamRule : RuleDefaults {
  static constexpr const char* kName = "adam";
  static constexpr int kStates = 2;  // the first and second moments
  Moment<T> second;
  T eps;
  Moment<T> first;

  template <typename V, typename Sqrt>
  EMBAG_INLINE V Step(V gradient, V /*parameter*/, V (&state)[kStates], Sqrt sqrt) const {
    return first.Update(state[0], gradient) /
           (sqrt(second.Update(state[1], gradient * gradient)) + eps);
  }
};

// Row-wise Adam without a first moment.
template <typename T>
struct RowwiseRmsRule : RuleDefaults {
  static constexpr const char* kName = "rowwise_rms";
  static constexpr bool kHasRowState = true;  // the second moment
  Moment<T> second;
  T eps;

  template <typename V, typename Sqrt>
  EMBAG_INLINE V RowFactor(V mean_square, V& state, Sqrt sqrt) const {
    const V divisor = sqrt(second.Update(state, mean_square)) + eps;
    return divisor == 0 ? V{} : 1 / divisor;
  }
};

template <typename T>
struct RowwiseAdamRule : RowwiseRmsRule<T> {
  static constexpr const char* kName = "rowwise_adam";
  static constexpr int kStates = 1;  // the first moment
  Moment<T> first;

  template <typename V, typename Sqrt>
  EMBAG_INLINE V Step(V gradient, V /*parameter*/, V (&state)[kStates], Sqrt) const {
    return first.Update(state[0], gradient);
  }
};

// The step is the new parameter less the old one. A rate of 0 changes nothing.
template <typename T>
struct FtrlRule : RuleDefaults {
  static constexpr const char* kName = "ftrl";
  static constexpr int kStates = 2;  // n, the sum of squares, and z, the linear term
  static constexpr bool kReadsParameter = true;
  T inverse_rate;  // 0 for a rate of 0
  T l1;
  T curvature;  // beta / rate + 2 * l2

  template <typename V, typename Sqrt>
  EMBAG_INLINE V Step(V gradient, V parameter, V (&state)[kStates], Sqrt sqrt) const {
    if (inverse_rate == 0) return V{};
    const V square = gradient * gradient, old_root = sqrt(state[0]);
    const V root = sqrt(state[0] += square);
    // This is root - old_root, without the cancellation.
    const V growth = root == 0 ? V{} : square / (root + old_root);
    const V z = state[1] += gradient - growth * inverse_rate * parameter;
    const V excess = z > l1 ? l1 - z : z < -l1 ? -l1 - z : z - z;  // The last keeps a NaN.
    const V divisor = root * inverse_rate + curvature;
    return (divisor == 0 ? V{} : excess / divisor) - parameter;
  }
};

// A rule's number is its position in this list.
template <typename T>
using Rules = std::tuple<IdentityRule, AdagradRule<T>, RowwiseAdagradRule<T>, AdamRule<T>,
                         RowwiseRmsRule<T>, RowwiseAdamRule<T>, FtrlRule<T>, HoldRule>;

inline constexpr int kNumRules = std::tuple_size_v<Rules<float>>;
inline constexpr int kMaxStates = 2;

// Calls f with a blank instance of rule `number`, to give f the rule's type. Each caller passes a
// lambda, so instruction sets share no copy of this.
template <typename T, int kNumber = 0, typename F>
void WithRule(int number, F f) {
  using Rule = std::tuple_element_t<kNumber, Rules<T>>;
  static_assert(Rule::kStates <= kMaxStates);
  if (number == kNumber) return f(Rule{});
  if constexpr (kNumber + 1 < kNumRules) WithRule<T, kNumber + 1>(number, f);
}

// Returns kNumRules if no rule has this name.
inline int RuleNumber(std::string_view name) {
  int found = kNumRules;
  for (int number = 0; number < kNumRules; ++number) {
    WithRule<float>(number, [&](auto rule) { found = name == rule.kName ? number : found; });
  }
  return found;
}

}  // namespace embag
