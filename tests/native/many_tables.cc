// The operations that join features, columns and tables, against plain loops.
#include <algorithm>
#include <cmath>

#include "ffi/cpu/ops/ops.h"
#include "tests/native/case.h"

namespace embag::check {
namespace {

using Integers = std::vector<int32_t>;

// Features that lie end to end. Each has bags of one size, or offsets, which may be bad.
struct Features {
  Features(Case& c, int64_t count, int64_t samples) {
    for (int64_t i = 0; i < count; ++i) {
      Feature f{uint32_t(ids.size()),           uint32_t(c.Below(2 * c.sizes.ids / count + 1)),
                uint32_t(offsets.size()),       Feature::kNone,
                uint32_t(c.Below(1000)),        uint32_t(c.Below(c.sizes.rows + 1)),
                c.OneIn(2) ? Feature::kNone : 1};
      Integers bounds(samples + 1);
      if (samples > 0 && c.OneIn(3)) {
        f.bag_size = f.num_ids / samples;
        for (int64_t sample = 0; sample <= samples; ++sample) bounds[sample] = sample * f.bag_size;
      } else {
        std::generate(bounds.begin() + 1, bounds.end(), [&] { return c.Below(f.num_ids + 1); });
        std::sort(bounds.begin(), bounds.end());
        if (c.OneIn(8)) bounds[c.Below(bounds.size())] = c.Garbage(f.num_ids, false);
        offsets.insert(offsets.end(), bounds.begin(), bounds.end());
      }
      const bool valid = bounds[0] == 0 && std::is_sorted(bounds.begin(), bounds.end()) &&
                         bounds.back() <= int64_t{f.num_ids};
      for (const int64_t id : c.Ids(f.num_ids, f.height, false)) ids.push_back(id);
      starts.push_back(valid ? bounds : Integers{});
      capacity += std::max<int64_t>(f.num_ids, samples);
      features.push_back(f);
    }
  }

  std::vector<Feature> features;
  std::vector<Integers> starts;  // of each feature's bags; empty if they are bad
  Integers ids, offsets;
  int64_t capacity = 0;
};

void Join(Case& c) {
  const int64_t count = 1 + c.Below(5), samples = c.Below(c.sizes.ids / count + 2);
  const Features given(c, count, samples);
  const Float type = c.SumType();
  const Floats weights = c.Weights(type, given.ids.size());
  const Floats out_weights(type, weights.given.empty() ? 0 : given.capacity, 1);
  const Memory ids(given.ids), offsets(given.offsets), features(given.features);
  const Memory out_ids(4 * given.capacity), out_offsets(4 * (samples * count + 1));
  FeatureJob job{{},    false,   weights.matrix.data, type,           features.As<Feature>(),
                 count, samples, c.OneIn(2),          given.capacity, out_ids.As()};
  job.source.ids = ids.As();
  job.source.num_ids = given.ids.size();
  job.source.offsets = offsets.As<int32_t>();
  job.source.num_bags = std::max<int64_t>(given.offsets.size(), 1) - 1;
  job.out_offsets = out_offsets.As<int32_t>();
  job.out_weights = out_weights.matrix.data;
  JoinFeatures(job, c.threads);

  Integers want_ids, want_offsets{0};
  Numbers want_weights;
  for (int64_t bag = 0; bag < samples * count; ++bag) {
    const Feature& f = given.features[bag % count];
    const Integers& starts = given.starts[bag % count];
    if (starts.empty()) want_ids.push_back(kBadId), want_weights.push_back(1);
    for (int64_t i = 0; !starts.empty() && i < starts[bag / count + 1] - starts[bag / count]; ++i) {
      const int64_t from = f.first_id + starts[bag / count] + i, id = given.ids[from];
      const int32_t outside = job.nan_on_bad_id ? kBadId : kNoRow;
      want_ids.push_back(id < 0 || id >= f.height ? outside
                         : id == f.padding        ? kNoRow
                                                  : id + f.first_row);
      want_weights.push_back(weights.OrOne(from));
    }
    want_offsets.push_back(want_ids.size());
  }
  want_ids.resize(given.capacity, kNoRow);
  want_weights.resize(out_weights.size());
  c.Expect("ids", out_ids, want_ids);
  c.Expect("offsets", out_offsets, want_offsets);
  c.Expect("weights", out_weights, want_weights);
}

void JoinAndSplitColumns(Case& c) {
  const Float type = c.AnyType();
  const int64_t rows = c.sizes.ids, width = c.sizes.width;
  const Floats left = c.Values(type, rows, width), right = c.Values(type, rows, 2 * width);
  const Floats joined(type, rows, 3 * width), new_left(type, rows, width),
      new_right(type, rows, 2 * width);
  if (joined.size() == 0) return;
  // The left part lies between the halves of the right one.
  const auto job = [&](const Floats& a, const Floats& b, bool splits) -> ColumnsJob {
    const auto block = [&](const Floats& x, int i) {
      return x.matrix.Block(0, i * width, rows, width);
    };
    return {{{block(b, 0), block(joined, 0)},
             {a.matrix, block(joined, 1)},
             {block(b, 1), block(joined, 2)}},
            joined.matrix,
            splits};
  };
  MoveColumns(job(left, right, false), c.threads);
  MoveColumns(job(new_left, new_right, true), c.threads);

  Numbers want;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t k = 0; k < width; ++k) want.push_back(right.At(row, k));
    for (int64_t k = 0; k < width; ++k) want.push_back(left.At(row, k));
    for (int64_t k = 0; k < width; ++k) want.push_back(right.At(row, width + k));
  }
  c.Expect("joined", joined, want);
  c.Expect("left", new_left, left.given);
  c.Expect("right", new_right, right.given);
}

// Two features of one table lie on both sides of another table's one. Each bag has two ids.
void PoolIntoColumns(Case& c) {
  const Float type = c.AnyType();
  const int64_t samples = c.sizes.ids / 6, widths[] = {c.sizes.width, c.Among({1, 4, 16})};
  if (widths[0] == 0) return;
  const std::vector<int64_t> starts[] = {{widths[0] + widths[1], 0}, {widths[0]}};
  const Floats joined(type, samples, 2 * widths[0] + widths[1]);
  Numbers want(joined.size());
  PoolColumnsJob job;
  std::vector<Floats> tables;
  std::vector<Memory> stored_ids;
  for (int part = 0; part < 2; ++part) {
    const int64_t count = starts[part].size(), width = widths[part], bags = samples * count;
    const Floats& table = tables.emplace_back(c.Values(type, c.sizes.rows, width, true));
    const std::vector<int64_t> drawn = c.Ids(2 * bags, c.sizes.rows, false);
    PoolJob pool;
    pool.bags = {stored_ids.emplace_back(Integers(drawn.begin(), drawn.end())).As(),
                 false,
                 2 * bags,
                 bags,
                 nullptr,
                 2,
                 c.sizes.rows};
    pool.table = table.matrix;
    pool.out = joined.matrix;
    pool.accumulation_type = type == Float::kF64 ? type : Float::kF32;
    pool.nan_on_bad_id = c.OneIn(2);
    job.parts.push_back({pool, {starts[part].data(), count, width}});
    for (int64_t i = 0; i < 2 * bags; ++i) {
      double* row = &want[i / 2 / count * joined.matrix.width + starts[part][i / 2 % count]];
      const double otherwise = pool.nan_on_bad_id ? NAN : 0;
      for (int64_t k = 0; k < width; ++k) {
        row[k] += pool.bags.InRange(drawn[i]) ? table.At(drawn[i], k) : otherwise;
      }
    }
  }
  PoolColumns(job, c.threads);
  c.Expect("joined", joined, want);
}

void Stack(Case& c) {
  const Float type = c.AnyType();
  std::vector<Floats> tables;
  StackJob job;
  Numbers want;
  for (int64_t left = 1 + c.Below(3); left > 0; --left) {
    const Floats& table =
        tables.emplace_back(c.Values(type, c.Below(c.sizes.rows + 1), c.sizes.width));
    job.tables.emplace_back(table.memory.As<char>(), table.matrix.Bytes());
    want.insert(want.end(), table.given.begin(), table.given.end());
  }
  const Floats stack(type, want.size() + c.Below(5), 1);
  job.out = stack.memory.As<char>();
  job.out_bytes = stack.matrix.Bytes();
  StackTables(job, c.threads);
  want.resize(stack.size());
  c.Expect("stack", stack, want);
}

}  // namespace

std::vector<Check> ManyTableChecks() {
  return {{"join features", Join},
          {"join and split columns", JoinAndSplitColumns},
          {"pool into columns", PoolIntoColumns},
          {"stack", Stack}};
}

}  // namespace embag::check
