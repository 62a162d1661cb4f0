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
  explicit Gradient(Case& c) : type(c.SumType()), width(c.sizes.width), num_rows(c.sizes.rows) {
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
    run_scales = c.Values(type, c.OneIn(4) ? capacity : 0, 1, true);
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

  StepJob Job() const {
    StepJob job;
    job.runs = runs;
    job.num_rows = num_rows;
    return job;
  }

  // Takes the step on the sorted runs, or if it can, half the time, on the entries as they were
  // given. Their values then lie among other columns, as features do in a joined cotangent.
  void Step(Case& c, StepJob job) const {
    const bool is_plain = job.adds && !job.updates.data && !job.norms && !runs.run_scales &&
                          position_in_bag.empty() && width > 0;
    if (!is_plain || c.OneIn(2)) return StepRuns(job, c.threads);
    const int64_t bags = values.matrix.rows, features = bags % 3 == 0 ? 3 : bags % 2 == 0 ? 2 : 1;
    const int64_t gap = c.Among<int64_t>({0, 1, width}), joined_width = features * (width + gap);
    std::vector<int64_t> starts;
    for (int64_t f = features - 1; f >= 0; --f) starts.push_back(gap + f * (width + gap));
    Floats joined(type, bags / features, joined_width);
    Numbers numbers(joined.size(), NAN);
    for (int64_t bag = 0; bag < bags; ++bag) {
      std::copy_n(&values.given[bag * width], width,
                  &numbers[bag / features * joined_width + starts[bag % features]]);
    }
    joined.Set(numbers);
    const Memory stored_keys(keys), stored_bag_ids(bag_ids);
    job.runs = {};
    job.runs.entries = {int64_t(keys.size()), stored_bag_ids.As<int32_t>(), weights.matrix.data};
    job.runs.values = joined.matrix;
    job.runs.scale = runs.scale;
    StepEntries({stored_keys.As<uint32_t>(), job, {starts.data(), features, width}}, c.threads);
  }

  const Float type;
  const int64_t width, num_rows;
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
  StepJob job = g.Job();
  job.updates = sums.matrix;
  job.norms = norms.matrix.data;
  StepRuns(job, c.threads);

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
  StepJob job = g.Job();
  job.adds = true;
  job.table = table.matrix;
  job.decay = decay.matrix.data;
  // Near float16's largest number, rounding either way could give an infinity.
  if (table.matrix.type == Float::kBF16 && c.OneIn(2)) job.seed = &seed;
  g.Step(c, job);

  Numbers want = table.given;
  g.ForRuns([&](int64_t, int64_t row, const Numbers& sum, double scale) {
    for (int64_t k = 0; k < g.width; ++k) {
      want[row * g.width + k] += scale * sum[k] + (rate == 0 ? 0 : rate * table.At(row, k));
    }
  });
  c.Expect("table", table, want, job.seed ? 0x1p-7 : 0);
}

// A rule with some constants, in plain arithmetic. The states start at 2 and 4, and the row's at 9.
struct PlainRule {
  const char* name;
  Numbers constants;
  int num_states;
  bool has_row_state;
  // Takes an element of the gradient, and its row's mean square. The parameter is 0.
  double (*step)(double g, double mean_square, double* states, double& row_state);
};

const PlainRule kPlainRules[] = {
    {"hold", {}, 1, false, [](double g, double, double* s, double&) { return s[0] = g; }},
    {"adagrad",
     {1},
     1,
     false,
     [](double g, double, double* s, double&) { return g / std::sqrt((s[0] = 2 + g * g) + 1); }},
    {"rowwise_adagrad",
     {1},
     0,
     true,
     [](double g, double q, double*, double& r) { return g / (std::sqrt(r = 9 + q) + 1); }},
    {"adam",
     {0.75, 0.25, 4, 1, 0.5, 0.5, 2},
     2,
     false,
     [](double g, double, double* s, double&) {
       return 2 * (s[0] = 1 + g / 2) / (std::sqrt(4 * (s[1] = 3 + g * g / 4)) + 1);
     }},
    {"rowwise_rms",
     {0.75, 0.25, 4, 1},
     0,
     true,
     [](double g, double q, double*, double& r) {
       return g / (std::sqrt(4 * (r = 6.75 + q / 4)) + 1);
     }},
    {"rowwise_adam",
     {0.75, 0.25, 4, 1, 0.5, 0.5, 2},
     1,
     true,
     [](double g, double q, double* s, double& r) {
       return 2 * (s[0] = 1 + g / 2) / (std::sqrt(4 * (r = 6.75 + q / 4)) + 1);
     }},
    {"ftrl",
     {2, 3, 1},
     2,
     false,
     [](double g, double, double* s, double&) {
       s[0] = 2 + g * g, s[1] = 4 + g;
       return (std::clamp(s[1], -3.0, 3.0) - s[1]) / (2 * std::sqrt(s[0]) + 1);
     }},
};

// The table starts at zero, so it ends as the updates.
void StepByRule(Case& c) {
  const Gradient g(c);
  const PlainRule& rule = kPlainRules[c.Below(std::size(kPlainRules))];
  const int64_t rows = c.sizes.rows, width = g.width;
  const Floats table = Filled(g.type, rows, width, 0), rate = Filled(g.type, 1, 1, -0.5),
               states[] = {Filled(g.type, rule.num_states > 0 ? rows : 0, width, 2),
                           Filled(g.type, rule.num_states > 1 ? rows : 0, width, 4)},
               row_state = Filled(g.type, rule.has_row_state ? rows : 0, 1, 9);
  const Floats updates(g.type, c.OneIn(4) ? g.runs.capacity : 0, width);
  Floats constants(g.type, rule.constants.size(), 1);
  constants.Set(rule.constants);
  StepJob job = g.Job();
  job.rule = RuleNumber(rule.name);
  job.constants = constants.matrix.data;
  job.states[0] = states[0].matrix, job.states[1] = states[1].matrix;
  job.row_state = row_state.matrix;
  job.rate = rate.matrix.data;
  job.table = table.matrix;
  job.updates = updates.matrix;
  job.adds = !updates.matrix.data;
  g.Step(c, job);

  Numbers want_table = table.given, want_updates(updates.size()), want_row = row_state.given;
  Numbers want_states[] = {states[0].given, states[1].given};
  g.ForRuns([&](int64_t run, int64_t row, const Numbers& sum, double scale) {
    const double mean_square = std::pow(scale * NormOf(sum.data(), width, 2), 2) / width;
    for (int64_t k = 0, at = row * width; k < width; ++k, ++at) {
      double own[2], of_row;
      const double update = -0.5 * rule.step(scale * sum[k], mean_square, own, of_row);
      (job.adds ? want_table[at] : want_updates[run * width + k]) = update;
      for (int s = 0; s < rule.num_states; ++s) want_states[s][at] = own[s];
      if (rule.has_row_state) want_row[row] = of_row;
    }
  });
  // A row's mean square adds the roundings of a sum to those of the rule.
  const double error = (g.type == Float::kF64 ? 0x1p-50 : 0x1p-21) * (rule.has_row_state ? 8 : 1);
  c.Expect("first state", states[0], want_states[0], error);
  c.Expect("second state", states[1], want_states[1], error);
  c.Expect("row state", row_state, want_row, error);
  c.Expect("updates", updates, want_updates, error);
  c.Expect("table", table, want_table, error);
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
  const Floats totals(g.type, c.sizes.rows, 1);
  StepJob reading = g.Job(), by_row = g.Job(), by_element = g.Job();
  reading.updates = by_element.updates = out.matrix;
  reading.norms = norms.matrix.data;
  by_row.rule = RuleNumber("rowwise_adagrad");
  by_row.row_state = totals.matrix;
  by_row.adds = true;
  by_row.table = by_element.states[0] = table.matrix;
  by_element.rule = RuleNumber("adagrad");
  by_row.constants = by_row.decay = by_element.constants = ones.matrix.data;
  for (const StepJob& job : {reading, by_row, by_element}) StepRuns(job, c.threads);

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
          {"rules", StepByRule},
          {"coalesce", ShortTable},
          {"corrupt runs", Corrupt, true}};
}

}  // namespace embag::check
