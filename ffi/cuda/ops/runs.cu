// Turns each run's sum into a norm, a stored row, an update in place, or an optimizer's step. Sums
// stay in registers until they are used. No two runs share a row, so threads need no atomics.
#include "ffi/cuda/kernels/dispatch.cuh"
#include "ffi/cuda/kernels/fold.cuh"
#include "ffi/cuda/kernels/rounding.cuh"
#include "ffi/cuda/kernels/runs.cuh"
#include "ffi/cuda/ops/ops.h"

namespace embag::cuda {
namespace {

template <typename S>
struct RunSums {
  using Sum = typename S::Sum;
  using Values = Pack<Sum, S::kLanes>;

  Totals<RunReducer<S>> unscaled;
  Workers workers;
  RunJob job;

  EMBAG_DEVICE bool InTable(uint32_t run) const { return job.runs.rows[run] < job.tables[0].rows; }
  EMBAG_DEVICE Values Scaled(uint32_t run, uint32_t pack) const {
    const Sum scale = job.runs.template ScaleOf<Sum>(run);
    Values sums = unscaled(run, pack);
    EMBAG_UNROLL for (int lane = 0; lane < S::kLanes; ++lane) sums[lane] *= scale;
    return sums;
  }
  // Fills a worker's share of the result: with value(run) for a run in use, and otherwise zeros.
  template <typename Value>
  EMBAG_DEVICE void WriteRows(uint32_t worker, uint32_t pack, Value value) const {
    const uint32_t column = pack * S::kLanes;
    workers.ForRunsInUse(worker, [&](uint32_t run) { WriteAt(value(run), job.out, run, column); });
    workers.ForUnusedRuns(worker, [&](uint32_t run) { WriteAt(Values{}, job.out, run, column); });
  }
};

template <typename S>
void Norms(const RunSums<S> sums, Call& call) {
  using Sum = typename S::Sum;
  const auto each = [=] __device__(uint32_t worker) {
    const auto write = [&](uint32_t run, Sum norm) {
      if (LeadsTeam()) static_cast<Sum*>(sums.job.out.data)[run] = norm;
    };
    sums.workers.ForRunsInUse(worker, [&](uint32_t run) {
      const auto read = [&](uint32_t pack) { return sums.unscaled(run, pack); };
      write(run, EuclideanNorm<Sum>(sums.unscaled.slots.packs, read));
    });
    sums.workers.ForUnusedRuns(worker, [&](uint32_t run) { write(run, 0); });
  };
  ForEach<RunReducer<S>::kResident>(call, sums.workers.size(), each,
                                    TeamFor(sums.unscaled.slots.packs));
}

template <typename S>
void Sums(const RunSums<S> sums, Call& call) {
  const auto each = [=] __device__(uint32_t worker, uint32_t pack) {
    sums.WriteRows(worker, pack, [&](uint32_t run) { return sums.Scaled(run, pack); });
  };
  ForEachPack<RunReducer<S>::kResident>(call, sums.workers.size(), sums.unscaled.slots.packs, each);
}

template <typename Element, typename S>
EMBAG_DEVICE void AddToRow(const RunSums<S>& sums, uint32_t run, uint32_t pack) {
  using Sum = typename S::Sum;
  const RunJob& job = sums.job;
  const uint32_t id = job.runs.rows[run], column = pack * S::kLanes;
  auto row = ReadAt<Element, S::kLanes>(job.tables[0], id, column);
  const auto steps = sums.Scaled(run, pack);
  const Sum decay = job.constants ? *static_cast<const Sum*>(job.constants) : 0;
  EMBAG_UNROLL for (int lane = 0; lane < S::kLanes; ++lane) {
    const Sum old = Convert<Sum>(row[lane]);
    // A decay of 0 must not turn an infinite element into NaN.
    const Sum step = decay == 0 ? steps[lane] : steps[lane] + decay * old;
    row[lane] = Convert<Element>(old + step);
    if constexpr (sizeof(Element) == 2) {
      if (!job.seed) continue;
      const uint32_t noise = Draw(Draw(*job.seed, id), column + lane);
      row[lane].bits = RoundStochastically<Conversions<Element>>(old, step, noise);
    }
  }
  WriteAt(row, job.tables[0], id, column);
}

template <typename Element, typename S>
void Add(const RunSums<S> sums, Call& call) {
  const auto each = [=] __device__(uint32_t worker, uint32_t pack) {
    sums.workers.ForRunsInUse(worker, [&](uint32_t run) {
      if (sums.InTable(run)) AddToRow<Element>(sums, run, pack);
    });
  };
  ForEachPack<RunReducer<S>::kResident>(call, sums.workers.size(), sums.unscaled.slots.packs, each);
}

// Applies a rule to N columns of a run's row: it updates their states, and returns their steps.
// gradient() is called after the states' loads have been issued, so that the waits overlap.
template <typename Rule, typename Sum, int N, typename Gradient>
EMBAG_DEVICE Pack<Sum, N> ApplyRule(const RunJob& job, uint32_t run, uint32_t pack,
                                    Gradient gradient) {
  const uint32_t id = job.runs.rows[run], column = pack * N;
  Pack<Sum, N> states[Rule::kStates];
  EMBAG_UNROLL for (int s = 0; s < Rule::kStates; ++s) {
    states[s] = ReadAt<Sum, N>(job.tables[s], id, column);
  }
  Pack<Sum, N> steps = gradient();
  const Rule rule = *static_cast<const Rule*>(job.constants);
  EMBAG_UNROLL for (int lane = 0; lane < N; ++lane) {
    Sum state[Rule::kStates];
    EMBAG_UNROLL for (int s = 0; s < Rule::kStates; ++s) state[s] = states[s][lane];
    steps[lane] = rule.Step(steps[lane], state, [](Sum x) { return std::sqrt(x); });
    EMBAG_UNROLL for (int s = 0; s < Rule::kStates; ++s) states[s][lane] = state[s];
  }
  EMBAG_UNROLL for (int s = 0; s < Rule::kStates; ++s) {
    WriteAt(states[s], job.tables[s], id, column);
  }
  return steps;
}

template <typename Rule, typename S>
void Steps(const RunSums<S> sums, Call& call) {
  const auto each = [=] __device__(uint32_t worker, uint32_t pack) {
    sums.WriteRows(worker, pack, [&](uint32_t run) {
      if (!sums.InTable(run)) return typename RunSums<S>::Values{};
      return ApplyRule<Rule, typename S::Sum, S::kLanes>(sums.job, run, pack,
                                                         [&] { return sums.Scaled(run, pack); });
    });
  };
  constexpr int kResident = S::kIsLarge ? kThreadsAt64Registers : kThreadsAt48Registers;
  ForEachPack<kResident>(call, sums.workers.size(), sums.unscaled.slots.packs, each);
}

template <typename S>
void ConsumeAs(S, const RunJob& job, Call& call) {
  using Sum = typename S::Sum;
  const SortedGrad& runs = job.runs;
  const auto totals =
      ReduceLongSegments(RunReducer<S>(runs), SegmentsOf(runs), runs.values.width, call);
  const RunSums<S> sums{totals, Workers(runs, totals.slots), job};
  if (job.action == Action::kNorms) return Norms(sums, call);
  if constexpr (sizeof(Sum) == 4) {
    if (job.tables[0].type == Float::kF16) return Add<Half>(sums, call);
    if (job.tables[0].type == Float::kBF16) return Add<BFloat16>(sums, call);
  }
  if constexpr (S::kLanes * sizeof(Sum) <= kLoadBytes) {
    if (job.action == Action::kSums) return Sums(sums, call);
    if (job.action == Action::kAdd) return Add<Sum>(sums, call);
    WithRule<Sum, Per::kElement>(job.rule, [&](auto rule) { Steps<decltype(rule)>(sums, call); });
  }
}

// Applies a per-row rule, with a thread for each run.
template <typename Rule, typename Sum>
void RowSteps(const RunJob job, Call& call) {
  ForEach(call, job.runs.capacity, [=] __device__(int64_t run) {
    const auto norm = [&] {
      return Pack<Sum, 1>{job.runs.ScaleOf<Sum>(run) * ReadAt<Sum, 1>(job.runs.values, run, 0)[0]};
    };
    const bool has_row = run < *job.runs.count && job.runs.rows[run] < job.tables[0].rows;
    static_cast<Sum*>(job.out.data)[run] =
        has_row ? ApplyRule<Rule, Sum, 1>(job, run, 0, norm)[0] : 0;
  });
}

template <typename Sum>
void RowStepsAs(const RunJob& job, Call& call) {
  WithRule<Sum, Per::kRow>(job.rule, [&](auto rule) { RowSteps<decltype(rule), Sum>(job, call); });
}

}  // namespace

void ConsumeRuns(const RunJob& job, Call& call) {
  const DenseView& values = job.runs.values;
  if (values.width == 0 || job.runs.capacity == 0) return call.Clear(job.out.data, job.out.Bytes());
  if (job.action == Action::kRowStep) {
    return (values.type == Float::kF64 ? RowStepsAs<double> : RowStepsAs<float>)(job, call);
  }
  int lanes = CommonLanes({values, Int32sLike(values, job.runs.argmax)});
  if (job.action != Action::kNorms) lanes = CommonLanes({job.out}, lanes);
  for (const DenseView& table : job.tables) lanes = CommonLanes({table}, lanes);
  const auto consume = [&](auto shape) { ConsumeAs(shape, job, call); };
  if (values.type == Float::kF64) return WithLanes<double, double>(lanes, consume);
  // Finding a run takes more instructions than summing it, so a thread takes eight columns where it
  // can. A thread that writes float32 rows takes four: with eight, each of its two stores would
  // fill only half of a 32-byte sector.
  const bool takes_eight = job.action == Action::kNorms ||
                           (job.action == Action::kAdd && SizeOf(job.tables[0].type) == 2);
  WithLanes<float, float, 8>(takes_eight ? lanes : std::min(lanes, 4), consume);
}

void WriteOne(float* to, Call& call) {
  ForEach(call, 1, [=] __device__(int64_t) { *to = 1; });
}

}  // namespace embag::cuda
