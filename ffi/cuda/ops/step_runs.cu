// A step on a sorted gradient: one kernel sums each run, applies the rule and writes the row. Sums
// stay in registers until they are used. No two runs share a row, so threads need no atomics.
#include "ffi/cuda/kernels/dispatch.cuh"
#include "ffi/cuda/kernels/fold.cuh"
#include "ffi/cuda/kernels/rounding.cuh"
#include "ffi/cuda/kernels/runs.cuh"
#include "ffi/cuda/ops/ops.h"

namespace embag::cuda {
namespace {

template <typename Rule, typename S>
struct Stepper {
  using Sum = typename S::Sum;
  static constexpr int N = S::kLanes;
  using Values = Pack<Sum, N>;

  Totals<RunReducer<S>> unscaled;
  Workers workers;
  StepJob job;

  EMBAG_DEVICE static Sum Sqrt(Sum x) { return std::sqrt(x); }
  EMBAG_DEVICE Rule rule() const {
    return std::is_empty_v<Rule> ? Rule{} : *static_cast<const Rule*>(job.constants);
  }
  EMBAG_DEVICE bool InTable(uint32_t run) const { return job.runs.rows[run] < job.num_rows; }

  // Takes one pack of a run whose row lies in the table, from its unscaled sums to the results.
  EMBAG_DEVICE void Finish(uint32_t run, uint32_t pack, Values values, Sum row_factor) const {
    const uint32_t row = job.runs.rows[run], column = pack * N;
    const Values old = job.table.data ? ReadTable(row, column) : Values{};
    Sum factor = job.runs.template ScaleOf<Sum>(run);
    if constexpr (Rule::kStates > 0) {
      Values states[Rule::kStates];
      EMBAG_UNROLL for (int s = 0; s < Rule::kStates; ++s) {
        states[s] = ReadAt<Sum, N>(job.states[s], row, column);
      }
      const Rule own = rule();
      EMBAG_UNROLL for (int lane = 0; lane < N; ++lane) {
        Sum state[Rule::kStates];
        EMBAG_UNROLL for (int s = 0; s < Rule::kStates; ++s) state[s] = states[s][lane];
        values[lane] = own.Step(factor * values[lane], old[lane], state, Sqrt);
        EMBAG_UNROLL for (int s = 0; s < Rule::kStates; ++s) states[s][lane] = state[s];
      }
      EMBAG_UNROLL for (int s = 0; s < Rule::kStates; ++s) {
        WriteAt(states[s], job.states[s], row, column);
      }
      factor = 1;
    }
    factor *= row_factor;
    if (job.rate) factor *= *static_cast<const Sum*>(job.rate);
    const Sum decay = job.decay ? *static_cast<const Sum*>(job.decay) : 0;
    EMBAG_UNROLL for (int lane = 0; lane < N; ++lane) {
      values[lane] *= factor;
      // A decay of 0 must not turn an infinite element into NaN.
      if (decay != 0) values[lane] += decay * old[lane];
    }
    if (job.updates.data) WriteAt(values, job.updates, run, column);
    if (!job.adds) return;
    if constexpr (sizeof(Sum) == 4) {
      if (job.table.type == Float::kF16) return Add<Half>(old, values, row, column);
      if (job.table.type == Float::kBF16) return Add<BFloat16>(old, values, row, column);
    }
    Add<Sum>(old, values, row, column);
  }

  // Gives a run that is unused, or lies outside the table, an update of zeros.
  EMBAG_DEVICE void Skip(uint32_t run, uint32_t pack) const {
    if (job.updates.data) WriteAt(Values{}, job.updates, run, pack * N);
  }

  // The table's type is a run-time branch, so that kernels are not compiled for each type and rule.
  EMBAG_DEVICE Values ReadTable(uint32_t row, uint32_t column) const {
    if constexpr (sizeof(Sum) == 4) {
      if (job.table.type == Float::kF16) return ReadAs<Half>(row, column);
      if (job.table.type == Float::kBF16) return ReadAs<BFloat16>(row, column);
    }
    return ReadAs<Sum>(row, column);
  }

  template <typename Element>
  EMBAG_DEVICE Values ReadAs(uint32_t row, uint32_t column) const {
    const auto* first = static_cast<const Element*>(job.table.data) + row * job.table.stride;
    return Decode<Sum>(Read<FloatPack<Element, N>>(first + column), job.table.type);
  }

  template <typename Element>
  EMBAG_DEVICE void Add(const Values& old, const Values& updates, uint32_t row,
                        uint32_t column) const {
    Pack<Element, N> sums;
    EMBAG_UNROLL for (int lane = 0; lane < N; ++lane) {
      sums[lane] = Convert<Element>(old[lane] + updates[lane]);
      if constexpr (sizeof(Element) == 2) {
        if (!job.seed) continue;
        const uint32_t noise = Draw(Draw(*job.seed, row), column + lane);
        sums[lane].bits =
            RoundStochastically<Conversions<Element>>(old[lane], updates[lane], noise);
      }
    }
    WriteAt(sums, job.table, row, column);
  }

  // Updates a row's state, and gives its factor to the whole team. read(pack) gives unscaled sums.
  template <typename Reader>
  EMBAG_DEVICE Sum RowFactor(uint32_t run, Reader read) const {
    Sum* stored = static_cast<Sum*>(job.row_state.data) + job.runs.rows[run];
    Sum state = LeadsTeam() ? *stored : 0, factor = 0;
    const Sum scale = job.runs.template ScaleOf<Sum>(run);
    const auto square = [scale](Sum x) { return scale * x * (scale * x); };
    const Sum mean_square =
        job.mean_squares
            ? static_cast<const Sum*>(job.mean_squares)[run]
            : FoldElements(unscaled.slots.packs, read, square, Plus{}) / job.runs.values.width;
    if (LeadsTeam()) {
      factor = rule().RowFactor(mean_square, state, Sqrt);
      *stored = state;
    }
    return FoldTeam(factor, Plus{});
  }
};

// A thread for each pack of a worker's rows.
template <typename Rule, typename S>
void StepPacks(const Stepper<Rule, S> stepper, Call& call) {
  const auto each = [=] __device__(uint32_t worker, uint32_t pack) {
    stepper.workers.ForRunsInUse(worker, [&](uint32_t run) {
      if (!stepper.InTable(run)) return stepper.Skip(run, pack);
      stepper.Finish(run, pack, stepper.unscaled(run, pack), 1);
    });
    if (!stepper.job.updates.data) return;
    stepper.workers.ForUnusedRuns(worker, [&](uint32_t run) { stepper.Skip(run, pack); });
  };
  constexpr bool kIsLight = Rule::kStates == 0 && !S::kIsLarge;
  ForEachPack<kIsLight ? kThreadsAt40Registers : kThreadsAt64Registers>(
      call, stepper.workers.size(), stepper.unscaled.slots.packs, each);
}

// A team of threads for each worker, for a step that needs a number for the whole row. Each thread
// keeps the sums of its first pack. A row of more packs than a warp has threads sums its later ones
// again, from the cache.
template <typename Rule, typename S>
void StepRows(const Stepper<Rule, S> stepper, Call& call) {
  using Sum = typename S::Sum;
  const uint32_t packs = stepper.unscaled.slots.packs;
  const auto each = [=] __device__(uint32_t worker) {
    const StepJob& job = stepper.job;
    const auto for_packs = [&](auto f) {
      _Pragma("unroll 1") for (uint32_t pack = threadIdx.x; pack < packs; pack += blockDim.x)
          f(pack);
    };
    const auto write_norm = [&](uint32_t run, Sum norm) {
      if (LeadsTeam()) static_cast<Sum*>(job.norms)[run] = norm;
    };
    stepper.workers.ForRunsInUse(worker, [&](uint32_t run) {
      Pack<Sum, S::kLanes> kept{};
      if (threadIdx.x < packs) kept = stepper.unscaled(run, threadIdx.x);
      const auto read = [&](uint32_t pack) {
        return pack == threadIdx.x ? kept : stepper.unscaled(run, pack);
      };
      Sum factor = 1;
      if constexpr (!Rule::kHasRowState) write_norm(run, EuclideanNorm<Sum>(packs, read));
      if (!stepper.InTable(run)) return for_packs([&](uint32_t pack) { stepper.Skip(run, pack); });
      if constexpr (Rule::kHasRowState) {
        factor = stepper.RowFactor(run, read);
      } else if (!job.adds && !job.updates.data) {
        return;
      }
      for_packs([&](uint32_t pack) { stepper.Finish(run, pack, read(pack), factor); });
    });
    if (!job.norms && !job.updates.data) return;
    stepper.workers.ForUnusedRuns(worker, [&](uint32_t run) {
      if (job.norms) write_norm(run, 0);
      for_packs([&](uint32_t pack) { stepper.Skip(run, pack); });
    });
  };
  int team = 1;
  while (team < kWarpThreads && team < int64_t{packs}) team *= 2;
  ForEach<kThreadsAt64Registers>(call, stepper.workers.size(), each, team);
}

template <typename S>
void StepAs(S, const StepJob& job, Call& call) {
  const SortedGrad& runs = job.runs;
  const auto totals =
      ReduceLongSegments(RunReducer<S>(runs), SegmentsOf(runs), runs.values.width, call);
  WithRule<typename S::Sum>(job.rule, [&](auto rule) {
    using Rule = decltype(rule);
    const Stepper<Rule, S> stepper{totals, Workers(runs, totals.slots), job};
    if constexpr (Rule::kHasRowState) {
      StepRows(stepper, call);
    } else if constexpr (Rule::kStates == 0) {
      job.norms ? StepRows(stepper, call) : StepPacks(stepper, call);
    } else {
      StepPacks(stepper, call);
    }
  });
}

}  // namespace

void StepRuns(const StepJob& job, Call& call) {
  const DenseView& values = job.runs.values;
  if (values.width == 0 || job.runs.capacity == 0) {
    return call.Clear(job.norms, job.norms ? job.runs.capacity * SizeOf(values.type) : 0);
  }
  int lanes = CommonLanes({values, Int32sLike(values, job.runs.argmax), job.table, job.updates});
  for (const DenseView& state : job.states) lanes = CommonLanes({state}, lanes);
  // Each rule is compiled for 16-byte loads, and for single elements.
  const auto step = [&](auto shape) { StepAs(shape, job, call); };
  if (values.type == Float::kF64) return WithLanes<double, double>(lanes, step);
  lanes < 4 ? step(Shape<float, float, 1>{}) : step(Shape<float, float, 4>{});
}

void WriteOne(float* to, Call& call) {
  ForEach(call, 1, [=] __device__(int64_t) { *to = 1; });
}

}  // namespace embag::cuda
