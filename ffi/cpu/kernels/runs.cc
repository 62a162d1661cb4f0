// Turns each run's sum into a norm, a stored row, an update in place, or an optimizer's step.
#include <utility>

#include "ffi/cpu/kernels/fold.h"
#include "ffi/cpu/kernels/rounding.h"
#include "ffi/cpu/kernels/run_loop.h"

namespace embag::EMBAG_ISA {
namespace {

// Norms, Sums, Add and Steps take the job by value, so the compiler knows that no store changes it.

// Prefetches the rows of later runs from one of the job's tables. A narrow row is requested all at
// once, and a wide one line by line during the work. On Zen 3, that took 5 to 9% off wide steps.
class RowPrefetcher {
 public:
  EMBAG_INLINE RowPrefetcher(const RunJob& job, int table, RunRange range)
      : table_(job.tables[table]),
        rows_(job.runs.rows),
        last_(range.last),
        wide_(table_.RowBytes() >= kWideBytes),
        all_at_once_(rows_, table_, range.first, wide_ ? range.first : last_, table_.RowBytes()) {}

  EMBAG_INLINE void AtRun(int64_t run) {
    all_at_once_.Fetch(run, 0);
    const uintptr_t row = rows_[run + kRunsAhead < last_ ? run + kRunsAhead : run];
    later_ = reinterpret_cast<uintptr_t>(table_.data) + row * table_.RowBytes();
  }
  EMBAG_INLINE void AtLine(int64_t byte) const {
    if (wide_) __builtin_prefetch(reinterpret_cast<const void*>(later_ + byte));
  }

 private:
  static constexpr int64_t kWideBytes = 768, kRunsAhead = 4;
  const DenseView table_;
  const uint32_t* rows_;
  const int64_t last_;
  const bool wide_;
  const Prefetcher<uint32_t> all_at_once_;
  uintptr_t later_ = 0;
};

template <typename Sum, int N, typename Width>
int64_t Norms(const RunJob job, RunRange range, Width width) {
  const RowFolder<Sum, N> fold_row(width);
  return ForRuns<Sum>(job.runs, range, !job.value_norms,
                      [&](int64_t run, const Sum* sum, Sum factor, int64_t bag)
                          EMBAG_INLINE_LAMBDA {
                            const bool known = job.value_norms && bag >= 0;
                            const Sum norm = known ? static_cast<const Sum*>(job.value_norms)[bag]
                                                   : Norm(fold_row, sum, width, 2);
                            static_cast<Sum*>(job.out.data)[run] = __builtin_fabs(factor) * norm;
                          });
}

template <typename Sum>
int64_t Sums(const RunJob job, RunRange range) {
  return ForRuns<Sum>(job.runs, range, true,
                      [&](int64_t run, const Sum* sum, Sum factor, int64_t) EMBAG_INLINE_LAMBDA {
                        Sum* out = static_cast<Sum*>(job.out.data) + run * job.out.width;
                        factor *= job.runs.ScaleOf<Sum>(run);
                        ForColumns<kFullLanes<Sum>>(
                            job.out.width, [&](auto lanes, int64_t column) EMBAG_INLINE_LAMBDA {
                              StoreBytes(factor * Load<Sum, lanes>(sum + column), out + column);
                            });
                      });
}

// kDecays = false leaves out the decay term: a rate of 0 would turn an infinite element into NaN.
template <typename Element, typename Sum, bool kStochastic, bool kDecays, typename Width>
int64_t Add(const RunJob job, RunRange range, Width width) {
  const DenseView& table = job.tables[0];
  RowPrefetcher prefetcher(job, 0, range);
  const Sum decay = kDecays ? *static_cast<const Sum*>(job.constants) : 0;
  const uint32_t seed = kStochastic ? *job.seed : 0;
  return ForRuns<Sum>(
      job.runs, range, true,
      [&](int64_t run, const Sum* sum, Sum factor, int64_t) EMBAG_INLINE_LAMBDA {
        prefetcher.AtRun(run);
        const uint32_t id = job.runs.rows[run];
        if (id >= table.rows) return;
        Element* row = static_cast<Element*>(table.data) + id * int64_t{width};
        factor *= job.runs.ScaleOf<Sum>(run);
        [[maybe_unused]] const uint32_t row_seed = Draw(seed, id);
        const auto at_line = [&](int64_t byte) EMBAG_INLINE_LAMBDA { prefetcher.AtLine(byte); };
        ForLines<Element, Sum>(width, at_line, [&](auto lanes, int64_t column) EMBAG_INLINE_LAMBDA {
          constexpr int N = lanes;
          const auto old = Load<Sum, N>(row + column);
          auto step = factor * Load<Sum, N>(sum + column);
          if constexpr (kDecays) step += decay * old;
          if constexpr (kStochastic) {
            StoreStochastically<N>(old, step, row_seed, column, row + column);
          } else if constexpr (sizeof(Element) == 2) {
            Narrow<N>(old + step, row + column);
          } else {
            StoreBytes(old + step, row + column);
          }
        });
      });
}

template <typename Element, typename Sum, bool kStochastic = false>
int64_t AddTo(const RunJob& job, RunRange range) {
  if constexpr (sizeof(Element) == 2 && !kStochastic) {
    if (job.seed) return AddTo<Element, Sum, true>(job, range);
  }
  if (job.constants && *static_cast<const Sum*>(job.constants) != 0) {
    return Add<Element, Sum, kStochastic, true>(job, range, job.tables[0].width);
  }
  return WithWidth<Element>(job.tables[0].width, [&](auto width) {
    return Add<Element, Sum, kStochastic, false>(job, range, width);
  });
}

template <typename Sum, typename Rule, int... kState>
int64_t Steps(const RunJob job, RunRange range, std::integer_sequence<int, kState...>) {
  constexpr int kStates = Rule::kStates;
  const auto rule = LoadBytes<Rule>(job.constants);
  const int64_t width = job.out.width;
  RowPrefetcher prefetchers[] = {{job, kState, range}...};
  return ForRuns<Sum>(
      job.runs, range, true,
      [&](int64_t run, const Sum* sum, Sum factor, int64_t) EMBAG_INLINE_LAMBDA {
        EMBAG_UNROLL for (int s = 0; s < kStates; ++s) prefetchers[s].AtRun(run);
        Sum* out = static_cast<Sum*>(job.out.data) + run * width;
        const uint32_t id = job.runs.rows[run];
        if (id >= job.tables[0].rows) {
          __builtin_memset(out, 0, width * sizeof(Sum));
          return;
        }
        factor *= job.runs.ScaleOf<Sum>(run);
        const auto at_line = [&](int64_t byte) EMBAG_INLINE_LAMBDA {
          EMBAG_UNROLL for (int s = 0; s < kStates; ++s) prefetchers[s].AtLine(byte);
        };
        ForLines<Sum, Sum>(width, at_line, [&](auto lanes, int64_t column) EMBAG_INLINE_LAMBDA {
          using V = Vec<Sum, lanes>;
          const auto place = [&](int s) EMBAG_INLINE_LAMBDA {
            return static_cast<Sum*>(job.tables[s].data) + id * width + column;
          };
          V state[kStates];
          EMBAG_UNROLL for (int s = 0; s < kStates; ++s) state[s] = LoadBytes<V>(place(s));
          const V gradient = factor * LoadBytes<V>(sum + column);
          const auto sqrt = [](V x) EMBAG_INLINE_LAMBDA { return Sqrt(x); };
          StoreBytes(rule.Step(gradient, state, sqrt), out + column);
          EMBAG_UNROLL for (int s = 0; s < kStates; ++s) StoreBytes(state[s], place(s));
        });
      });
}

template <typename Sum>
int64_t ConsumeAs(const RunJob& job, RunRange range) {
  switch (job.action) {
    case Action::kNorms:
      return WithWidth<Sum>(job.runs.values.width, [&](auto width) {
        return WithLanes<kFullLanes<Sum>>(width, [&](auto lanes) {
          return Norms<Sum, decltype(lanes)::value>(job, range, width);
        });
      });
    case Action::kSums:
      return Sums<Sum>(job, range);
    case Action::kElementStep: {
      int64_t stopped_at = range.last;
      WithRule<Sum, Per::kElement>(job.rule, [&](auto rule) {
        using Rule = decltype(rule);
        stopped_at = Steps<Sum, Rule>(job, range, std::make_integer_sequence<int, Rule::kStates>{});
      });
      return stopped_at;
    }
    default:  // kAdd. ops/runs.cc does kRowStep without a kernel.
      if (job.tables[0].type == Float::kF16) return AddTo<Half, float>(job, range);
      if (job.tables[0].type == Float::kBF16) return AddTo<BFloat16, float>(job, range);
      return AddTo<Sum, Sum>(job, range);
  }
}

}  // namespace

int64_t ConsumeRuns(const RunJob& job, RunRange range) {
  return (job.runs.values.type == Float::kF64 ? ConsumeAs<double> : ConsumeAs<float>)(job, range);
}

}  // namespace embag::EMBAG_ISA
