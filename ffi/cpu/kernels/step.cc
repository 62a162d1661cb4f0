// A step on a range of runs. It sums a run, applies the rule and writes the row before it goes on
// to the next, so that all this work hides the wait for later rows. Doing each stage for a block of
// 16 runs at a time left the memory idle in between, and took longer on Zen 5.
#include <type_traits>

#include "ffi/cpu/kernels/fold.h"
#include "ffi/cpu/kernels/rounding.h"
#include "ffi/cpu/kernels/run_loop.h"

namespace embag::EMBAG_ISA {
namespace {

// Prefetches the rows of later runs from the table or a state. A narrow row is requested all at
// once, and a wide one line by line during the work. On Zen 3, that took 5 to 9% off wide steps.
class RowPrefetcher {
 public:
  EMBAG_INLINE RowPrefetcher(const uint32_t* rows, const DenseView& table, const RunRange& range)
      : data_(reinterpret_cast<uintptr_t>(table.data)),
        row_bytes_(table.RowBytes()),
        rows_(rows),
        last_(range.last),
        all_at_once_(rows, table, range.first, IsWide() ? range.first : last_, row_bytes_) {}

  // kBytes is as for Prefetcher::Fetch.
  template <int64_t kBytes = 0>
  EMBAG_INLINE void AtRun(int64_t run) {
    all_at_once_.Fetch<kBytes>(run, 0);
    if (!IsWide()) return;
    later_ = data_ + rows_[run + kRunsAhead < last_ ? run + kRunsAhead : run] * row_bytes_;
  }
  EMBAG_INLINE void AtLine(int64_t byte) const {
    if (IsWide()) __builtin_prefetch(reinterpret_cast<const void*>(later_ + byte));
  }

 private:
  static constexpr int64_t kWideBytes = 768, kRunsAhead = 4;
  EMBAG_INLINE bool IsWide() const { return row_bytes_ >= kWideBytes; }

  uintptr_t data_;
  int64_t row_bytes_;
  const uint32_t* rows_;
  int64_t last_;
  Prefetcher<uint32_t> all_at_once_;
  uintptr_t later_ = 0;
};

// Returns a row of the table in the sums' type, which it converts into `spare` if it must.
template <typename Sum>
__attribute__((noinline)) const Sum* ReadRow(const DenseView& table, int64_t row, Sum* spare) {
  const void* stored = table.Row(row);
  if (SizeOf(table.type) == sizeof(Sum)) return static_cast<const Sum*>(stored);
  const auto widen = [&](const auto* from) {
    ForColumns<kFullLanes<Sum>>(table.width, [&](auto lanes, int64_t column) EMBAG_INLINE_LAMBDA {
      StoreBytes(Load<Sum, lanes>(from + column), spare + column);
    });
  };
  table.type == Float::kF16 ? widen(static_cast<const Half*>(stored))
                            : widen(static_cast<const BFloat16*>(stored));
  return spare;
}

// Adds factor * values to a row of the table, rounding once.
template <typename Element, bool kStochastic, typename Sum, typename Width>
EMBAG_INLINE void AddToRow(const StepJob& job, uint32_t id, const Sum* values, Sum factor,
                           Width width, const RowPrefetcher& prefetcher) {
  Element* row = static_cast<Element*>(job.table.data) + id * int64_t{width};
  [[maybe_unused]] const uint32_t seed = kStochastic ? Draw(*job.seed, id) : 0;
  const auto add = [&](auto lanes, int64_t column) EMBAG_INLINE_LAMBDA {
    constexpr int N = lanes;
    const auto old = Load<Sum, N>(row + column), step = factor * Load<Sum, N>(values + column);
    if constexpr (kStochastic) {
      StoreStochastically<N>(old, step, seed, column, row + column);
    } else if constexpr (sizeof(Element) == 2) {
      Narrow<N>(old + step, row + column);
    } else {
      StoreBytes(old + step, row + column);
    }
  };
  if constexpr (constexpr int kWidth = Width{}; kWidth > 0) {  // No constant width is wide.
    constexpr int N = kWidth < kFullLanes<Sum> ? kWidth : kFullLanes<Sum>;
    EMBAG_UNROLL for (int at = 0; at < kWidth; at += N) add(std::integral_constant<int, N>{}, at);
  } else {
    const auto at_line = [&](int64_t byte) EMBAG_INLINE_LAMBDA { prefetcher.AtLine(byte); };
    ForLines<Element, Sum>(width, at_line, add);
  }
}

// Ends any run's step, whose update before its decay is factor * values. It is one function for all
// the rules, so that they are not compiled for each type of table. `buffer` has two rows.
template <typename Sum>
__attribute__((noinline)) void Finish(const StepJob& job, int64_t run, const Sum* values,
                                      Sum factor, Sum* buffer, const RowPrefetcher prefetcher) {
  const int64_t width = job.runs.values.width;
  const uint32_t id = job.runs.rows[run];
  // A decay of 0 must not turn an infinite element into NaN.
  const Sum decay = job.decay ? *static_cast<const Sum*>(job.decay) : 0;
  if (decay != 0 || job.updates.data) {
    const Sum* old = decay != 0 ? ReadRow(job.table, id, buffer + width) : nullptr;
    Sum* update = job.updates.data ? static_cast<Sum*>(job.updates.data) + run * width : buffer;
    ForColumns<kFullLanes<Sum>>(width, [&](auto lanes, int64_t column) EMBAG_INLINE_LAMBDA {
      const auto step = factor * Load<Sum, lanes>(values + column);
      StoreBytes(old ? step + decay * Load<Sum, lanes>(old + column) : step, update + column);
    });
    values = update;
    factor = 1;
  }
  if (!job.adds) return;
  const auto add = [&](auto element) EMBAG_INLINE_LAMBDA {
    using Element = decltype(element);
    if constexpr (sizeof(Element) == 2) {
      if (job.seed) return AddToRow<Element, true>(job, id, values, factor, width, prefetcher);
    }
    AddToRow<Element, false>(job, id, values, factor, width, prefetcher);
  };
  if constexpr (sizeof(Sum) == 4) {
    if (job.table.type == Float::kF16) return add(Half{});
    if (job.table.type == Float::kBF16) return add(BFloat16{});
  }
  add(Sum{});
}

// Applies a rule's Step to each element of factor * values, and writes the steps to `buffer`.
template <typename Sum, typename Rule>
EMBAG_INLINE void StepElements(const StepJob& job, const Rule& rule, int64_t id, const Sum* values,
                               Sum factor, Sum* buffer, const RowPrefetcher* prefetchers) {
  constexpr int kStates = Rule::kStates;
  const int64_t width = job.runs.values.width;
  const Sum* parameter = Rule::kReadsParameter ? ReadRow(job.table, id, buffer + width) : nullptr;
  const auto at_line = [&](int64_t byte) EMBAG_INLINE_LAMBDA {
    EMBAG_UNROLL for (int s = 0; s < kStates; ++s) prefetchers[s].AtLine(byte);
  };
  ForLines<Sum, Sum>(width, at_line, [&](auto lanes, int64_t column) EMBAG_INLINE_LAMBDA {
    using V = Vec<Sum, lanes>;
    const auto place = [&](int s) EMBAG_INLINE_LAMBDA {
      return static_cast<Sum*>(job.states[s].data) + id * width + column;
    };
    V state[kStates];
    EMBAG_UNROLL for (int s = 0; s < kStates; ++s) state[s] = LoadBytes<V>(place(s));
    const V gradient = factor * LoadBytes<V>(values + column);
    const V old = Rule::kReadsParameter ? LoadBytes<V>(parameter + column) : V{};
    const auto sqrt = [](V x) EMBAG_INLINE_LAMBDA { return Sqrt(x); };
    StoreBytes(rule.Step(gradient, old, state, sqrt), buffer + column);
    EMBAG_UNROLL for (int s = 0; s < kStates; ++s) StoreBytes(state[s], place(s));
  });
}

// N is the lanes with which a row is folded into its norm or its mean square.
template <typename Sum, typename Rule, int N, typename Width>
int64_t Steps(const StepJob& given_job, RunRange range, Width width) {
  constexpr int64_t kRowStatesAhead = 32;
  const StepJob job = given_job;  // A local copy cannot alias the stores.
  const uint32_t* rows = job.runs.rows;
  auto* buffer = static_cast<Sum*>(range.buffer);
  Rule rule{};
  if constexpr (!std::is_empty_v<Rule>) rule = LoadBytes<Rule>(job.constants);
  const Sum scale = *static_cast<const Sum*>(job.runs.scale);
  const Sum rate = job.rate ? *static_cast<const Sum*>(job.rate) : 1;
  const Weights<Sum> run_scales(job.runs.run_scales);
  const bool only_adds =
      job.adds && !job.decay && !job.updates.data && SizeOf(job.table.type) == sizeof(Sum);
  const RowFolder<Sum, N> fold_row(width);
  RowPrefetcher for_table(rows, job.table, range);
  RowPrefetcher for_states[kMaxStates] = {{rows, job.states[0], range},
                                          {rows, job.states[1], range}};

  const auto step = [&](int64_t run, const Sum* values, Sum factor) EMBAG_INLINE_LAMBDA {
    for_table.AtRun<Width{} * sizeof(Sum)>(run);
    EMBAG_UNROLL for (int s = 0; s < Rule::kStates; ++s) for_states[s].AtRun(run);
    if (std::is_same_v<Rule, IdentityRule> && job.norms) {
      static_cast<Sum*>(job.norms)[run] = __builtin_fabs(factor) * Norm(fold_row, values, width, 2);
    }
    const uint32_t id = rows[run];
    if (id >= job.num_rows) {
      if (job.updates.data) __builtin_memset(job.updates.Row(run), 0, width * sizeof(Sum));
      return;
    }
    factor *= scale * run_scales[run];
    Sum last_factor = rate;
    if constexpr (Rule::kHasRowState) {
      auto* states = static_cast<Sum*>(job.row_state.data);
      const uintptr_t later =
          rows[run + kRowStatesAhead < range.last ? run + kRowStatesAhead : run];
      __builtin_prefetch(
          reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(states) + later * sizeof(Sum)));
      const auto square = [&](int64_t column) EMBAG_INLINE_LAMBDA {
        const auto gradient = factor * Load<Sum, N>(values + column);
        return gradient * gradient;
      };
      const Sum mean_square = job.mean_squares ? static_cast<const Sum*>(job.mean_squares)[run]
                                               : fold_row(square, kAdd) / Sum(width);
      const auto sqrt = [](Sum x) EMBAG_INLINE_LAMBDA { return Sqrt(Vec<Sum, 1>{x})[0]; };
      last_factor *= rule.RowFactor(mean_square, states[id], sqrt);
    }
    if constexpr (Rule::kStates > 0) {
      StepElements(job, rule, id, values, factor, buffer, for_states);
      values = buffer;
      factor = 1;
    }
    if (only_adds) {
      return AddToRow<Sum, false>(job, id, values, factor * last_factor, width, for_table);
    }
    if (!job.adds && !job.updates.data) return;
    Finish(given_job, run, values, factor * last_factor, buffer, for_table);
  };
  return ForRuns<Sum>(job.runs, width, range, step);
}

template <typename Sum, typename Rule>
int64_t StepWith(const StepJob& job, RunRange range) {
  constexpr int kFull = kFullLanes<Sum>;
  const auto at_width = [&](auto width) {
    // A row narrower than a vector is folded an element at a time, unless its width is constant.
    constexpr int64_t kWidth = decltype(width){};
    if constexpr (kWidth > 0) {
      return Steps<Sum, Rule, (kWidth < kFull ? kWidth : kFull)>(job, range, width);
    } else if constexpr (Rule::kStates > 0 && !Rule::kHasRowState) {
      return Steps<Sum, Rule, 1>(job, range, width);
    } else {
      return width < kFull ? Steps<Sum, Rule, 1>(job, range, width)
                           : Steps<Sum, Rule, kFull>(job, range, width);
    }
  };
  // With a state for each element, the loops over a row cost little beside the rule.
  if constexpr (Rule::kStates > 0) {
    return at_width(job.runs.values.width);
  } else {
    return WithWidth<Sum>(job.runs.values.width, at_width);
  }
}

template <typename Sum>
int64_t StepAs(const StepJob& job, RunRange range) {
  int64_t stopped_at = range.last;
  WithRule<Sum>(job.rule,
                [&](auto rule) { stopped_at = StepWith<Sum, decltype(rule)>(job, range); });
  return stopped_at;
}

}  // namespace

int64_t StepRuns(const StepJob& job, RunRange range) {
  return (job.runs.values.type == Float::kF64 ? StepAs<double> : StepAs<float>)(job, range);
}

}  // namespace embag::EMBAG_ISA
