// The optimizers' arithmetic, shared by the CPU and CUDA. Both back ends register a handler for
// each rule in `Rules`, so a new optimizer needs no other C++. Its Python side repeats it in JAX.
//
// A rule is a struct template over the float type T, with these members:
//
//   kName      the name of its handler
//   kPer       what its states hold a number for: each element of the table, or each row
//   kStates    the number of state arrays
//   fields     its constants, in the order that Python sends them: one or more, all of type T
//   Step       updates the states, and returns the step or the factor
//
// For Per::kElement, Step takes an element of the gradient and returns that element's step. V may
// be a vector of elements, so choose with `?:` and not with `if`. For Per::kRow, Step takes the
// 2-norm of a row's gradient, and returns the factor that turns the gradient into the row's step.
#pragma once

#include <algorithm>
#include <tuple>
#include <utility>

#include "ffi/common/types.h"

namespace embag {

enum class Per { kElement, kRow };

template <typename T>
struct AdagradRule {
  static constexpr const char* kName = "adagrad";
  static constexpr Per kPer = Per::kElement;
  static constexpr int kStates = 1;  // the sum of squares
  T eps;

  template <typename V, typename Sqrt>
  EMBAG_INLINE V Step(V gradient, V (&state)[kStates], Sqrt sqrt) const {
    state[0] += gradient * gradient;
    return (state[0] > 0 ? 1 / sqrt(state[0] + eps) : V{}) * gradient;
  }
};

template <typename T>
struct AdamRule {
  static constexpr const char* kName = "adam";
  static constexpr Per kPer = Per::kElement;
  static constexpr int kStates = 2;  // the first and second moments
  T b1, one_minus_b1, correction1;   // A correction is 1 / (1 - b^step).
  T b2, one_minus_b2, correction2;
  T eps;

  template <typename V, typename Sqrt>
  EMBAG_INLINE V Step(V gradient, V (&state)[kStates], Sqrt sqrt) const {
    state[0] = b1 * state[0] + one_minus_b1 * gradient;
    state[1] = b2 * state[1] + one_minus_b2 * (gradient * gradient);
    return state[0] * correction1 / (sqrt(state[1] * correction2) + eps);
  }
};

template <typename T>
struct RowwiseAdagradRule {
  static constexpr const char* kName = "rowwise_adagrad";
  static constexpr Per kPer = Per::kRow;
  static constexpr int kStates = 1;  // the sum of the gradients' mean squares
  T eps;
  T width;  // of the table

  template <typename Sqrt>
  EMBAG_INLINE T Step(T norm, T (&state)[kStates], Sqrt sqrt) const {
    state[0] += norm * norm / width;
    const T divisor = sqrt(state[0]) + eps;
    return divisor == 0 ? 0 : 1 / divisor;
  }
};

// A rule's number is its position in this list.
template <typename T>
using Rules = std::tuple<AdagradRule<T>, AdamRule<T>, RowwiseAdagradRule<T>>;

inline constexpr int kNumRules = std::tuple_size_v<Rules<float>>;
inline constexpr std::make_integer_sequence<int, kNumRules> kRuleNumbers{};
template <int kNumber, typename T = float>
using RuleAt = std::tuple_element_t<kNumber, Rules<T>>;

inline constexpr int kMaxStates = std::apply(
    [](auto... rules) { return std::max({decltype(rules)::kStates...}); }, Rules<float>{});

// Calls f with a blank instance of rule `number`, to give f the rule's type. f is compiled only for
// the rules of kind kPer. Each caller passes a lambda, so instruction sets share no copy of this.
template <typename T, Per kPer, int kNumber = 0, typename F>
void WithRule(int number, F f) {
  if constexpr (RuleAt<kNumber>::kPer == kPer) {
    if (number == kNumber) f(RuleAt<kNumber, T>{});
  }
  if constexpr (kNumber + 1 < kNumRules) WithRule<T, kPer, kNumber + 1>(number, f);
}

}  // namespace embag
