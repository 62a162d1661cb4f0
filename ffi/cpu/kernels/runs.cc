// What becomes of each run's sum: a norm, a stored row, an update in place, or an optimizer's step.
#include "ffi/common/rules.h"
#include "ffi/cpu/kernels/fold.h"
#include "ffi/cpu/kernels/rounding.h"
#include "ffi/cpu/kernels/run_loop.h"

namespace embag::EMBAG_ISA {
namespace {

// Each function takes its own copy of the job, which no store can alias.

template <typename Sum>
EMBAG_INLINE Sum ScaleOf(const Runs& runs, int64_t run) {
  return static_cast<const Sum*>(runs.scales)[run * runs.scale_stride];
}

EMBAG_INLINE Prefetcher<uint32_t> RowPrefetcher(const RunJob& job, const Matrix& table,
                                                RunRange range) {
  return {job.runs.rows, table, range.first, range.last, job.tables[0].RowBytes()};
}

template <typename Sum, int N>
int64_t Norms(const RunJob job, RunRange range) {
  const int64_t width = job.runs.values.width;
  const RowFolder<Sum, N> fold_row(width);
  return ForRuns<Sum>(
      job.runs, range, !job.value_norms,
      [&](int64_t run, const Sum* sum, Sum factor, int64_t source) EMBAG_INLINE_LAMBDA {
        const bool known = job.value_norms && source >= 0;
        const Sum norm = known ? static_cast<const Sum*>(job.value_norms)[source]
                               : Norm(fold_row, sum, width, 2);
        static_cast<Sum*>(job.out.data)[run] = __builtin_fabs(factor) * norm;
      });
}

template <typename Sum>
int64_t Sums(const RunJob job, RunRange range) {
  return ForRuns<Sum>(job.runs, range, true,
                      [&](int64_t run, const Sum* sum, Sum factor, int64_t) EMBAG_INLINE_LAMBDA {
                        Sum* out = static_cast<Sum*>(job.out.data) + run * job.out.width;
                        factor *= ScaleOf<Sum>(job.runs, run);
                        ForColumns<kFullLanes<Sum>>(
                            job.out.width, [&](auto lanes, int64_t column) EMBAG_INLINE_LAMBDA {
                              StoreBytes(factor * Load<Sum, lanes>(sum + column), out + column);
                            });
                      });
}

template <typename Element, typename Sum, bool kUnbiased>
int64_t Add(const RunJob job, RunRange range) {
  const Matrix& table = job.tables[0];
  const Prefetcher<uint32_t> prefetcher = RowPrefetcher(job, table, range);
  const Sum decay = job.constants ? *static_cast<const Sum*>(job.constants) : 0;
  const bool decays = decay != 0;  // A decay of 0 must not turn an infinite element into NaN.
  const uint32_t seed = kUnbiased ? *job.seed : 0;
  return ForRuns<Sum>(job.runs, range, true,
                      [&](int64_t run, const Sum* sum, Sum factor, int64_t) EMBAG_INLINE_LAMBDA {
                        prefetcher.Fetch(run, 0);
                        const uint32_t id = job.runs.rows[run];
                        if (id >= table.rows) return;
                        Element* row = static_cast<Element*>(table.data) + id * table.width;
                        factor *= ScaleOf<Sum>(job.runs, run);
                        [[maybe_unused]] const uint32_t row_seed = Draw(seed, id);
                        ForColumns<kFullLanes<Sum>>(
                            table.width, [&](auto lanes, int64_t column) EMBAG_INLINE_LAMBDA {
                              constexpr int N = lanes;
                              const auto old = Load<Sum, N>(row + column);
                              auto step = factor * Load<Sum, N>(sum + column);
                              if (decays) step += decay * old;
                              if constexpr (kUnbiased) {
                                StoreUnbiased<N>(old, step, row_seed, column, row + column);
                              } else if constexpr (sizeof(Element) == 2) {
                                Narrow<N>(old + step, row + column);
                              } else {
                                StoreBytes(old + step, row + column);
                              }
                            });
                      });
}

template <typename Element>
int64_t AddToNarrow(const RunJob& job, RunRange range) {
  return (job.seed ? Add<Element, float, true> : Add<Element, float, false>)(job, range);
}

template <typename Sum, typename Rule>
int64_t Steps(const RunJob job, RunRange range) {
  constexpr int kStates = Rule::kStates;
  const auto rule = LoadBytes<Rule>(job.constants);
  const int64_t width = job.out.width;
  const Prefetcher<uint32_t> prefetchers[] = {RowPrefetcher(job, job.tables[0], range),
                                              RowPrefetcher(job, job.tables[1], range)};
  return ForRuns<Sum>(
      job.runs, range, true,
      [&](int64_t run, const Sum* sum, Sum factor, int64_t) EMBAG_INLINE_LAMBDA {
        EMBAG_UNROLL for (int s = 0; s < kStates; ++s) prefetchers[s].Fetch(run, 0);
        Sum* out = static_cast<Sum*>(job.out.data) + run * width;
        const uint32_t id = job.runs.rows[run];
        if (id >= job.tables[0].rows) {
          __builtin_memset(out, 0, width * sizeof(Sum));
          return;
        }
        factor *= ScaleOf<Sum>(job.runs, run);
        ForColumns<kFullLanes<Sum>>(width, [&](auto lanes, int64_t column) EMBAG_INLINE_LAMBDA {
          using V = Vec<Sum, lanes>;
          const auto place = [&](int s) EMBAG_INLINE_LAMBDA {
            return static_cast<Sum*>(job.tables[s].data) + id * width + column;
          };
          V state[kStates];
          EMBAG_UNROLL for (int s = 0; s < kStates; ++s) state[s] = LoadBytes<V>(place(s));
          const V gradient = factor * LoadBytes<V>(sum + column);
          const auto root = [](V x) EMBAG_INLINE_LAMBDA { return Sqrt(x); };
          StoreBytes(rule.Step(gradient, state, root), out + column);
          EMBAG_UNROLL for (int s = 0; s < kStates; ++s) StoreBytes(state[s], place(s));
        });
      });
}

template <typename Sum>
int64_t ConsumeAs(const RunJob& job, RunRange range) {
  switch (job.action) {
    case Action::kNorms:
      return WithLanes<kFullLanes<Sum>>(job.runs.values.width, [&](auto lanes) {
        return Norms<Sum, decltype(lanes)::value>(job, range);
      });
    case Action::kSums:
      return Sums<Sum>(job, range);
    case Action::kAdagrad:
      return Steps<Sum, AdagradRule<Sum>>(job, range);
    case Action::kAdam:
      return Steps<Sum, AdamRule<Sum>>(job, range);
    default:
      if (job.tables[0].type == Float::kF16) return AddToNarrow<Half>(job, range);
      if (job.tables[0].type == Float::kBF16) return AddToNarrow<BFloat16>(job, range);
      return Add<Sum, Sum, false>(job, range);
  }
}

}  // namespace

int64_t ConsumeRuns(const RunJob& job, RunRange range) {
  return (job.runs.values.type == Float::kF64 ? ConsumeAs<double> : ConsumeAs<float>)(job, range);
}

}  // namespace embag::EMBAG_ISA
