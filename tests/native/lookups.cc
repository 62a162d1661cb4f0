// The operations on bags, against plain loops.
#include <algorithm>
#include <cmath>

#include "ffi/cpu/ops/ops.h"
#include "tests/native/case.h"

namespace embag::check {
namespace {

Memory Stored(const std::vector<int64_t>& ids, bool wide) {
  return wide ? Memory(ids) : Memory(std::vector<int32_t>(ids.begin(), ids.end()));
}

Memory ScratchFor(int64_t ids) { return Memory((ids + 1) * kScratchBytesPerId); }

// Bags of one size or with offsets, which may be bad or leave ids unused.
struct Batch {
  explicit Batch(Case& c, bool singles = false) {
    bags.num_rows = c.sizes.rows;
    bags.wide_ids = c.OneIn(3);
    bags.has_padding = c.OneIn(3);
    if (bags.has_padding) bags.padding = c.Below(bags.num_rows + 2) - 1;
    bags.num_ids = c.sizes.ids;
    if (singles || c.OneIn(2)) {
      bags.bag_size = singles ? 1 : c.Among<int64_t>({1, 1, c.Below(12), bags.num_ids / 3});
      bags.num_bags = bags.bag_size ? bags.num_ids / bags.bag_size : c.Below(3);
      bags.num_ids = bags.num_bags * bags.bag_size;
      for (int64_t bag = 0; bag <= bags.num_bags; ++bag) starts.push_back(bag * bags.bag_size);
    } else {
      DrawOffsets(c);
    }
    ids = c.Ids(bags.num_ids, bags.num_rows, bags.wide_ids);
    stored_ids = Stored(ids, bags.wide_ids);
    bags.ids = stored_ids.As();
  }

  void DrawOffsets(Case& c) {
    bags.num_bags = c.Below(c.OneIn(2) ? 6 : bags.num_ids / 3 + 3);
    starts.assign(bags.num_bags + 1, 0);
    for (int64_t bag = 1; bag <= bags.num_bags; ++bag) starts[bag] = c.Below(bags.num_ids + 1);
    std::sort(starts.begin(), starts.end());
    if (c.OneIn(8)) starts[c.Below(starts.size())] = c.Garbage(bags.num_ids, false);
    valid = starts[0] == 0 && std::is_sorted(starts.begin(), starts.end()) &&
            starts.back() <= bags.num_ids;
    stored_starts = Memory(starts);
    bags.offsets = stored_starts.As<int32_t>();
  }

  bool Inside(int64_t id) const { return 0 <= id && id < bags.num_rows; }
  bool Pads(int64_t id) const { return bags.has_padding && id == bags.padding; }

  // Calls f(bag, position, id) for each id in a bag, valid or not. With bad offsets there is none.
  template <typename F>
  void ForIdsInBags(F f) const {
    for (int64_t bag = 0; valid && bag < bags.num_bags; ++bag) {
      for (int64_t i = starts[bag]; i < starts[bag + 1]; ++i) f(bag, i, ids[i]);
    }
  }

  template <typename F>
  void ForValid(F f) const {
    ForIdsInBags([&](int64_t bag, int64_t i, int64_t id) {
      if (Inside(id) && !Pads(id)) f(bag, i, id);
    });
  }

  void ExpectNaNs(Numbers& pooled, int64_t width, bool nan_on_bad_id) const {
    if (!valid) std::fill(pooled.begin(), pooled.end(), NAN);
    ForIdsInBags([&](int64_t bag, int64_t, int64_t id) {
      if (nan_on_bad_id && !Inside(id) && !Pads(id))
        std::fill_n(pooled.begin() + bag * width, width, NAN);
    });
  }

  BagCSR bags;
  std::vector<int64_t> ids;
  std::vector<int32_t> starts;
  bool valid = true;
  Memory stored_ids, stored_starts;
};

struct Pooling {
  explicit Pooling(Case& c)
      : batch(c),
        table(c.Table()),
        out(c.OneIn(3) || CodeBits(table.matrix.type) ? c.AnyType() : table.matrix.type,
            batch.bags.num_bags, c.sizes.width),
        job{batch.bags, table.matrix, out.matrix, c.SumType(table.matrix.type, out.matrix.type)},
        weights(c.Weights(job.accumulation_type, batch.bags.num_ids)),
        want(out.size()) {
    job.weights = weights.matrix.data;
    job.nan_on_bad_id = c.OneIn(2);
  }

  Batch batch;
  Floats table, out;
  PoolJob job;
  Floats weights;
  Numbers want;
};

void Sum(Case& c) {
  Pooling p(c);
  const int64_t width = c.sizes.width;
  const Floats divisors = c.Divisors(p.job.accumulation_type, p.job.bags.num_bags);
  p.job.divisors = divisors.matrix.data;
  PoolSum(p.job, c.threads);

  p.batch.ForValid([&](int64_t bag, int64_t i, int64_t id) {
    for (int64_t k = 0; divisors.OrOne(bag) != 0 && k < width; ++k) {
      p.want[bag * width + k] += p.weights.OrOne(i) * p.table.At(id, k) / divisors.OrOne(bag);
    }
  });
  p.batch.ExpectNaNs(p.want, width, p.job.nan_on_bad_id);
  c.Expect("sums", p.out, p.want);
}

void Max(Case& c) {
  Pooling p(c);
  const int64_t width = c.sizes.width;
  const Memory argmax(c.OneIn(2) ? 0 : 4 * p.out.size());
  p.job.out_argmax = argmax.As<int32_t>();
  PoolMax(p.job, c.threads);

  std::vector<int32_t> in_bag(p.out.size(), -1);
  p.batch.ForValid([&](int64_t bag, int64_t i, int64_t id) {
    for (int64_t k = 0, at = bag * width; k < width; ++k, ++at) {
      const double value = p.weights.OrOne(i) * p.table.At(id, k);
      if (in_bag[at] >= 0 && (std::isnan(p.want[at]) || value <= p.want[at])) continue;
      p.want[at] = value;
      in_bag[at] = i - p.batch.starts[bag];
    }
  });
  p.batch.ExpectNaNs(p.want, width, p.job.nan_on_bad_id);
  c.Expect("maxima", p.out, p.want);
  c.Expect("argmax", argmax, in_bag);
}

template <bool kOfMax>
void Gradient(Case& c) {
  const Batch batch(c);
  const int64_t width = c.sizes.width;
  const Floats cotangent = c.Values(c.AnyType(), batch.bags.num_bags, width);
  const Floats out(c.OneIn(3) ? c.AnyType() : cotangent.matrix.type, c.sizes.rows, width);
  const Float type = c.SumType(cotangent.matrix.type, out.matrix.type);
  const Floats weights = c.Weights(type, kOfMax ? 0 : batch.bags.num_ids);
  const Floats divisors = c.Divisors(type, kOfMax ? 0 : batch.bags.num_bags);
  std::vector<int32_t> in_bag(kOfMax ? cotangent.size() : 0);
  for (int32_t& position : in_bag) position = c.OneIn(9) ? c.Garbage(3, false) : c.Below(3);
  const Memory argmax(in_bag);
  TableGradient({batch.bags, cotangent.matrix, out.matrix, type, weights.matrix.data,
                 divisors.matrix.data, argmax.As<int32_t>()},
                ScratchFor(batch.bags.num_ids).As(), c.threads);

  Numbers want(out.size());
  batch.ForValid([&](int64_t bag, int64_t i, int64_t id) {
    for (int64_t k = 0; divisors.OrOne(bag) != 0 && k < width; ++k) {
      if (kOfMax && in_bag[bag * width + k] != i - batch.starts[bag]) continue;
      want[id * width + k] += weights.OrOne(i) / divisors.OrOne(bag) * cotangent.At(bag, k);
    }
  });
  c.Expect("gradient", out, want);
}

void DotsAndNorms(Case& c) {
  const Batch batch(c);
  const int64_t width = c.sizes.width, count = batch.bags.num_ids;
  const Floats table = c.Table();
  const Float type = c.SumType(table.matrix.type);
  const Floats cotangent = c.Values(type, batch.bags.num_bags, width);
  const Floats divisors = c.Divisors(type, batch.bags.num_bags);
  const Floats dots(type, count, 1), norms(type, count, 1);
  const double p = c.Among<double>({1, 2, 2, 3, INFINITY});
  RowDot({batch.bags, table.matrix, cotangent.matrix, dots.matrix, divisors.matrix.data},
         c.threads);
  IdNorms({batch.bags, table.matrix, norms.matrix, p, 0.25}, c.threads);

  Numbers want_dots(count), want_norms(count), of_rows(c.sizes.rows);
  for (int64_t row = 0; row < c.sizes.rows; ++row) {
    of_rows[row] = NormOf(table.given.data() + row * width, width, p);
  }
  batch.ForValid([&](int64_t bag, int64_t i, int64_t id) {
    want_norms[i] = of_rows[id] / 4;
    for (int64_t k = 0; divisors.OrOne(bag) != 0 && k < width; ++k) {
      want_dots[i] += table.At(id, k) * cotangent.At(bag, k) / divisors.OrOne(bag);
    }
  });
  c.Expect("dots", dots, want_dots);
  c.Expect("norms", norms, want_norms, type == Float::kF64 ? 1e-14 : 0x1p-22);
}

void Counts(Case& c) {
  const Batch batch(c);
  const int64_t ids = batch.bags.num_ids, bags = batch.bags.num_bags;
  const Memory sizes(4 * bags), counts(4 * ids);
  BagSizes({batch.bags, sizes.As<int32_t>()}, c.threads);
  IdCounts({batch.bags, counts.As<int32_t>()}, ScratchFor(ids).As(), c.threads);

  std::vector<int32_t> of_bags(bags), of_rows(c.sizes.rows), of_ids(ids);
  batch.ForValid([&](int64_t bag, int64_t, int64_t id) { ++of_bags[bag], ++of_rows[id]; });
  batch.ForValid([&](int64_t, int64_t i, int64_t id) { of_ids[i] = of_rows[id]; });
  c.Expect("sizes", sizes, of_bags);
  c.Expect("counts", counts, of_ids);
}

void Put(Case& c) {
  const Batch batch(c, true);
  const int64_t width = c.sizes.width;
  const Floats table = c.Values(c.AnyType(), c.sizes.rows, width);
  const Floats rows = c.Values(table.matrix.type, batch.bags.num_ids, width);
  PutRows({batch.bags, table.matrix, rows.matrix}, c.threads);

  Numbers want = table.given;
  batch.ForValid([&](int64_t, int64_t i, int64_t id) {
    std::copy_n(rows.given.begin() + i * width, width, want.begin() + id * width);
  });
  c.Expect("table", table, want);
}

void ListedEntries(Case& c) {
  const Batch batch(c);
  const int64_t size = batch.bags.num_ids;
  const Float type = c.SumType();
  const Floats weights = c.Weights(type, size), out_weights(type, weights.size(), 1);
  const Memory keys(4 * size), bag_ids(4 * size);
  ListEntries({{batch.bags, {}, {}, type, weights.matrix.data},
               keys.As<uint32_t>(),
               {size, bag_ids.As<int32_t>(), out_weights.matrix.data}},
              c.threads);

  std::vector<int32_t> want_keys(size), want_bags(size, -1);
  Numbers want_weights(weights.size());
  batch.ForValid([&](int64_t, int64_t i, int64_t id) { want_keys[i] = id + 1; });
  batch.ForIdsInBags([&](int64_t bag, int64_t i, int64_t) {
    want_bags[i] = bag;
    if (weights.size() > 0) want_weights[i] = weights.At(i);
  });
  c.Expect("keys", keys, want_keys);
  c.Expect("bags", bag_ids, want_bags);
  c.Expect("weights", out_weights, want_weights);
}

void SeveralTables(Case& c) {
  const Float type = c.AnyType();
  const int64_t num_tables = 1 + c.Below(4), samples = c.sizes.ids / num_tables;
  MultiTakeJob lookup;
  lookup.wide_ids = c.OneIn(2);
  lookup.nan_on_bad_id = c.OneIn(2);
  MultiTakeJob transposed = lookup;
  std::vector<Floats> tables, gradients;
  std::vector<int64_t> ids(samples * num_tables);
  int64_t width = 0;
  for (int64_t t = 0; t < num_tables; ++t) {
    const int64_t rows = c.Below(c.sizes.rows + 1), columns = c.Below(c.sizes.width + 1);
    lookup.tables.push_back(tables.emplace_back(c.Values(type, rows, columns)).matrix);
    transposed.tables.push_back(gradients.emplace_back(type, rows, columns).matrix);
    const std::vector<int64_t> column = c.Ids(samples, rows, lookup.wide_ids);
    for (int64_t sample = 0; sample < samples; ++sample)
      ids[sample * num_tables + t] = column[sample];
    width += columns;
  }
  const Memory stored = Stored(ids, lookup.wide_ids);
  const Floats joined(type, samples, width), cotangent = c.Values(type, samples, width);
  lookup.ids = transposed.ids = stored.As();
  lookup.joined = joined.matrix;
  transposed.joined = cotangent.matrix;
  MultiTake(lookup, c.threads);
  MultiTakeTranspose(transposed, Memory(num_tables * (samples + 1) * kMultiScratchBytesPerId).As(),
                     c.threads);

  Numbers want(joined.size(), lookup.nan_on_bad_id ? NAN : 0);
  for (int64_t t = 0, first = 0; t < num_tables; first += tables[t++].matrix.width) {
    const DenseView& table = tables[t].matrix;
    Numbers sums(tables[t].size());
    for (int64_t sample = 0; sample < samples; ++sample) {
      const int64_t id = ids[sample * num_tables + t];
      for (int64_t k = 0; 0 <= id && id < table.rows && k < table.width; ++k) {
        want[sample * width + first + k] = tables[t].At(id, k);
        sums[id * table.width + k] += cotangent.At(sample, first + k);
      }
    }
    c.Expect("gradient", gradients[t], sums);
  }
  c.Expect("joined rows", joined, want);
}

}  // namespace

std::vector<Check> LookupChecks() {
  return {{"sum", Sum},
          {"max", Max},
          {"the gradient of a sum", Gradient<false>},
          {"the gradient of a max", Gradient<true>},
          {"dots and norms", DotsAndNorms},
          {"counts", Counts},
          {"put", Put},
          {"entries", ListedEntries},
          {"several tables", SeveralTables}};
}

}  // namespace embag::check
