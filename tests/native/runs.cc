// The operations on row-sparse gradients, against plain loops.
#include <algorithm>
#include <cmath>
#include <map>

#include "ffi/cpu/ops/ops.h"
#include "tests/native/case.h"

namespace embag::check {
namespace {

using Integers = std::vector<int32_t>;

Integers Draw(Case& c, int64_t count, int64_t limit) {
  Integers drawn(count);
  for (int32_t& value : drawn) value = c.OneIn(40) ? c.Garbage(limit, false) : c.Below(limit);
  return drawn;
}

// Entries, some with rows or bag_ids that do not exist, as SortEntries groups them.
struct Gradient {
  explicit Gradient(Case& c) : type(c.SumType()), width(c.sizes.width) {
    const int64_t size = c.sizes.ids, capacity = std::min(size, c.sizes.rows);
    values = c.Values(type, c.Below(size / 4 + 3), width, true);
    const std::vector<int64_t> ids = c.Ids(size, c.sizes.rows, false);
    for (int64_t i = 0; i < size; ++i) {
      keys.push_back(ids[i] + 1);
      if (0 <= ids[i] && ids[i] < c.sizes.rows) entries_of_row[ids[i]].push_back(i);
    }
    bag_ids = Draw(c, size, values.matrix.rows);
    if (c.OneIn(4) && size > 0)
      position_in_bag = Draw(c, size, 3), argmax = Draw(c, values.size(), 3);
    weights = c.Weights(type, size);

    count = Memory(4), rows = Memory(4 * capacity), offsets = Memory(4 * capacity + 4);
    sorted_bag_ids = Memory(4 * size), sorted_position_in_bag = Memory(4 * position_in_bag.size());
    sorted_weights = Memory(weights.memory.bytes()), stored_argmax = Memory(argmax);
    runs.capacity = capacity;
    runs.count = count.As<int32_t>();
    runs.rows = rows.As<uint32_t>();
    runs.offsets = offsets.As<int32_t>();
    runs.entries = {size, sorted_bag_ids.As<int32_t>(), sorted_weights.As(),
                    sorted_position_in_bag.As<int32_t>()};
    const Memory stored_keys(keys), stored_bag_ids(bag_ids),
        stored_position_in_bag(position_in_bag);
    const Entries given{size, stored_bag_ids.As<int32_t>(), weights.matrix.data,
                        stored_position_in_bag.As<int32_t>()};
    SortEntries({stored_keys.As<uint32_t>(), given, type, c.sizes.rows, runs},
                Memory((size + 1) * kSortScratchBytesPerId).As(), c.threads);

    runs.values = values.matrix;
    runs.argmax = stored_argmax.As<int32_t>();
    scale = c.Values(type, 1, 1, true);
    run_scales = c.Values(type, c.OneIn(2) ? capacity : 0, 1, true);
    runs.scale = scale.matrix.data;
    runs.run_scales = run_scales.matrix.data;
  }

  // Calls f(run, row, the unscaled sum, the scale).
  template <typename F>
  void ForRuns(F f) const {
    int64_t run = 0;
    for (const auto& [row, entries] : entries_of_row) {
      Numbers sum(width);
      for (const int64_t entry : entries) {
        const int64_t bag = bag_ids[entry];
        for (int64_t k = 0; 0 <= bag && bag < values.matrix.rows && k < width; ++k) {
          if (!position_in_bag.empty() && argmax[bag * width + k] != position_in_bag[entry])
            continue;
          sum[k] += weights.OrOne(entry) * values.At(bag, k);
        }
      }
      f(run, row, sum, scale.At(0) * run_scales.OrOne(run));
      ++run;
    }
  }

  RunJob Job(Action action, const Floats& out = {}) const {
    RunJob job;
    job.action = action;
    job.runs = runs;
    job.out = out.matrix;
    return job;
  }

  // `norms` takes the place of the runs' sums for a per-row rule.
  RunJob StepJob(std::string_view name, const Floats& constants, const Floats& out,
                 const Floats& norms = {}) const {
    RunJob job = Job(name == "rowwise_adagrad" ? Action::kRowStep : Action::kElementStep, out);
    const auto names =
        std::apply([](auto... rules) { return std::vector{rules.kName...}; }, Rules<float>{});
    job.rule = std::find(names.begin(), names.end(), name) - names.begin();
    job.constants = constants.matrix.data;
    if (job.action == Action::kRowStep) {
      job.runs = {runs.capacity, runs.count, runs.rows, nullptr, {},
                  norms.matrix,  nullptr,    runs.scale};
    }
    return job;
  }

  const Float type;
  const int64_t width;
  Floats values, weights, scale, run_scales;
  std::vector<uint32_t> keys;
  Integers bag_ids, position_in_bag, argmax;
  std::map<int64_t, std::vector<int64_t>> entries_of_row;
  Memory count, rows, offsets, sorted_bag_ids, sorted_weights, sorted_position_in_bag,
      stored_argmax;
  SortedGrad runs;
};

Floats Filled(Float type, int64_t rows, int64_t width, double value) {
  Floats floats(type, rows, width);
  floats.Set(Numbers(floats.size(), value));
  return floats;
}

void SortSumsAndNorms(Case& c) {
  const Gradient g(c);
  const int64_t capacity = g.runs.capacity;
  const Floats sums(g.type, capacity, g.width), norms(g.type, capacity, 1);
  ConsumeRuns(g.Job(Action::kSums, sums), c.threads);
  ConsumeRuns(g.Job(Action::kNorms, norms), c.threads);

  Integers rows(capacity, c.sizes.rows);
  Numbers want_sums(sums.size()), want_norms(capacity);
  g.ForRuns([&](int64_t run, int64_t row, const Numbers& sum, double scale) {
    rows[run] = row;
    want_norms[run] = NormOf(sum.data(), g.width, 2);
    for (int64_t k = 0; k < g.width; ++k) want_sums[run * g.width + k] = scale * sum[k];
  });
  c.Expect("count", g.count, {static_cast<int32_t>(g.entries_of_row.size())});
  c.Expect("rows", g.rows, rows);
  c.Expect("sums", sums, want_sums);
  c.Expect("norms", norms, want_norms, g.type == Float::kF64 ? 1e-14 : 0x1p-19);
}

void Add(Case& c) {
  const Gradient g(c);
  const Float narrow = c.Among({Float::kF16, Float::kBF16, Float::kF32});
  const Floats table = c.Values(g.type == Float::kF64 ? g.type : narrow, c.sizes.rows, g.width);
  const double rate = c.Among({0.0, -0.5});
  const Floats decay = Filled(g.type, rate != 0 || c.OneIn(2), 1, rate);
  const uint32_t seed = c.Below(1LL << 32);
  RunJob job = g.Job(Action::kAdd);
  job.tables[0] = table.matrix;
  job.constants = decay.matrix.data;
  // Near float16's largest number, rounding either way could give an infinity.
  if (table.matrix.type == Float::kBF16 && c.OneIn(2)) job.seed = &seed;
  ConsumeRuns(job, c.threads);

  Numbers want = table.given;
  g.ForRuns([&](int64_t, int64_t row, const Numbers& sum, double scale) {
    for (int64_t k = 0; k < g.width; ++k) {
      want[row * g.width + k] += scale * sum[k] + (rate == 0 ? 0 : rate * table.At(row, k));
    }
  });
  c.Expect("table", table, want, job.seed ? 0x1p-7 : 0);
}

// With these constants, Adagrad's step is g / sqrt(3 + g²), and Adam's 2 m / (sqrt(4 v) + 1).
void Steps(Case& c) {
  const Gradient g(c);
  const bool adam = c.OneIn(2);
  const Floats first = Filled(g.type, c.sizes.rows, g.width, 2),
               out(g.type, g.runs.capacity, g.width);
  const Floats second = Filled(g.type, adam ? c.sizes.rows : 0, g.width, 4);
  Floats constants(g.type, adam ? 7 : 1, 1);
  constants.Set(adam ? Numbers{0.5, 0.5, 2, 0.75, 0.25, 4, 1} : Numbers{1});
  RunJob job = g.StepJob(adam ? "adam" : "adagrad", constants, out);
  job.tables[0] = first.matrix;
  if (adam) job.tables[1] = second.matrix;
  ConsumeRuns(job, c.threads);

  Numbers m = first.given, v = second.given, steps(out.size());
  g.ForRuns([&](int64_t run, int64_t row, const Numbers& sum, double scale) {
    for (int64_t k = 0, at = row * g.width; k < g.width; ++k, ++at) {
      const double x = scale * sum[k];
      m[at] = adam ? 1 + x / 2 : 2 + x * x;
      if (adam) v[at] = 3 + x * x / 4;
      steps[run * g.width + k] =
          adam ? 2 * m[at] / (std::sqrt(4 * v[at]) + 1) : x / std::sqrt(m[at] + 1);
    }
  });
  const double error = g.type == Float::kF64 ? 0x1p-50 : 0x1p-21;
  c.Expect("first state", first, m, error);
  c.Expect("second state", second, v, error);
  c.Expect("steps", out, steps, error);
}

// With a width of 4, an eps of 1 and totals of 2, a factor is 1 / (sqrt(2 + norm² / 4) + 1).
void Rowwise(Case& c) {
  const Gradient g(c);
  const Floats totals = Filled(g.type, c.sizes.rows, 1, 2);
  const Floats norms = c.Values(g.type, g.runs.capacity, 1, true), out(g.type, g.runs.capacity, 1);
  Floats constants(g.type, 2, 1);
  constants.Set({1, 4});
  RunJob job = g.StepJob("rowwise_adagrad", constants, out, norms);
  job.tables[0] = totals.matrix;
  ConsumeRuns(job, c.threads);

  Numbers want = totals.given, factors(norms.size());
  g.ForRuns([&](int64_t run, int64_t row, const Numbers&, double) {
    want[row] += std::pow(g.scale.At(0) * norms.At(run), 2) / 4;
    factors[run] = 1 / (std::sqrt(want[row]) + 1);
  });
  c.Expect("totals", totals, want);
  c.Expect("factors", out, factors, g.type == Float::kF64 ? 0x1p-50 : 0x1p-21);
}

void ShortTable(Case& c) {
  c.sizes.rows = std::min(c.sizes.rows, c.sizes.ids / (1 + c.Below(100)));
  if (c.sizes.rows == 0 || c.sizes.width == 0) return;
  Gradient g(c);
  g.position_in_bag.clear();
  const Memory keys(g.keys), bag_ids(g.bag_ids);
  const Floats sums(g.type, c.sizes.rows, g.width);
  SortedGrad out{c.sizes.rows, g.runs.count, g.runs.rows, nullptr, {}, sums.matrix};
  const Entries entries{c.sizes.ids, bag_ids.As<int32_t>(), g.weights.matrix.data};
  Coalesce({keys.As<uint32_t>(), entries, g.values.matrix, out},
           Memory((c.sizes.ids + 1) * kScratchBytesPerId).As(), c.threads);

  Integers rows(c.sizes.rows, c.sizes.rows);
  Numbers want(sums.size());
  g.ForRuns([&](int64_t run, int64_t row, const Numbers& sum, double) {
    rows[run] = row;
    std::copy(sum.begin(), sum.end(), want.begin() + run * g.width);
  });
  c.Expect("count", g.count, {static_cast<int32_t>(g.entries_of_row.size())});
  c.Expect("rows", g.rows, rows);
  c.Expect("sums", sums, want);
}

// No result is defined, but a row that no run names must stay as it was.
void Corrupt(Case& c) {
  const Gradient g(c);
  for (const Memory* memory : {&g.count, &g.rows, &g.offsets, &g.sorted_bag_ids}) {
    const int64_t size = memory->bytes() / 4;
    for (int64_t left = size ? c.Below(4) : 0; left > 0; --left) {
      memory->As<int32_t>()[c.Below(size)] = c.OneIn(2) ? c.Below(size) : c.Garbage(size, false);
    }
  }
  const Floats table = c.Values(g.type, c.sizes.rows, g.width), ones = Filled(g.type, 2, 1, 1);
  const Floats out(g.type, g.runs.capacity, g.width), norms(g.type, g.runs.capacity, 1);
  const Floats totals(g.type, c.sizes.rows, 1), factors(g.type, g.runs.capacity, 1);
  ConsumeRuns(g.Job(Action::kSums, out), c.threads);
  ConsumeRuns(g.Job(Action::kNorms, norms), c.threads);
  RunJob rowwise = g.StepJob("rowwise_adagrad", ones, factors, norms);
  rowwise.tables[0] = totals.matrix;
  ConsumeRuns(rowwise, c.threads);
  for (RunJob job : {g.Job(Action::kAdd), g.StepJob("adagrad", ones, out)}) {
    job.tables[0] = table.matrix;
    job.constants = ones.matrix.data;
    ConsumeRuns(job, c.threads);
  }

  Numbers want = table.given;
  for (int64_t run = 0; run < g.runs.capacity; ++run) {
    const int64_t row = g.runs.rows[run];
    for (int64_t k = 0; row < c.sizes.rows && k < g.width; ++k) {
      want[row * g.width + k] = table.Get(row * g.width + k);
    }
  }
  c.Expect("table", table, want);
}

}  // namespace

std::vector<Check> RunChecks() {
  return {{"sort, sums and norms", SortSumsAndNorms},
          {"add", Add},
          {"steps", Steps},
          {"row-wise Adagrad", Rowwise},
          {"coalesce", ShortTable},
          {"corrupt runs", Corrupt, true}};
}

}  // namespace embag::check
