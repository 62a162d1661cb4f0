#include "ffi/common/id_check.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <mutex>
#include <set>
#include <string>

#include "ffi/common/operands.h"

namespace embag {
namespace {

constexpr size_t kLinesPerSecond = 3;

IdCheck AsIdCheck(Buffer ids, Buffer offsets, Buffer heights) {
  const auto shape = ids.dimensions(), offsets_shape = offsets.dimensions();
  IdCheck check;
  check.wide_ids = AreWide(ids);
  Require(shape.size() <= kMaxIdAxes && Size(ids) <= kMaxIds, "the ids",
          "have at most 6 axes and 2^31 - 2 elements");
  Require(heights.element_type() == ids.element_type() && Size(heights) <= kMaxIds, "the heights",
          "have the ids' type");
  check.ids = ids.untyped_data();
  check.heights = heights.untyped_data();
  check.rank = shape.size();
  std::copy(shape.begin(), shape.end(), check.shape);
  check.num_ids = Size(ids);
  check.num_tables = Size(heights);
  if (Size(offsets) == 0) return check;

  Require(shape.size() > 0 && shape.size() == offsets_shape.size() && Size(offsets) <= kMaxRows &&
              std::equal(shape.begin(), shape.end() - 1, offsets_shape.begin()),
          "the offsets", "have the ids' leading axes");
  check.offsets = AsInt32(offsets, "the offsets", Size(offsets));
  check.num_offsets = Size(offsets);
  check.num_bags = offsets_shape.back() - 1;
  return check;
}

// jax_embag/_primitives/host_report.py has the same words, for the pure-JAX path.
std::string Describe(const Fault& fault, bool for_gradient) {
  using std::to_string;
  std::string text = fault.kind == Fault::kId ? "indices" : "offsets";
  for (int axis = 0; axis < fault.rank; ++axis) {
    text += (axis == 0 ? "[" : ", ") + to_string(fault.position[axis]);
  }
  text += (fault.rank > 0 ? "] is " : " is ") + to_string(fault.value);
  text += fault.kind == Fault::kId
              ? ", but the table has " + to_string(fault.high + 1) + " rows."
              : ", but must be from " + to_string(fault.low) + " to " + to_string(fault.high) + ".";
  return text +
         (for_gradient ? " The value is NaN, and the gradient is zero." : " It is left out.");
}

}  // namespace

CheckJob MakeCheckJob(const Frame& f) {
  const size_t count = f.in.size() / 3;
  f.Check(3 * count + 1, 1);
  const int32_t* shards = Size(f.in.back()) ? AsInt32(f.in.back(), "the shards", count) : nullptr;
  CheckJob job{{}, f.Attribute<bool>("for_gradient"), AsInt32(f.out[0], "the result", 1)};
  job.checks.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    job.checks.push_back(AsIdCheck(f.in[3 * i], f.in[3 * i + 1], f.in[3 * i + 2]));
    if (shards) job.checks.back().shard = shards + i;
  }
  return job;
}

void Report(const Fault& fault, bool for_gradient) {
  using Clock = std::chrono::steady_clock;
  struct Recent {
    std::mutex mutex;
    Clock::time_point since;
    std::set<std::string> lines;
  };
  static Recent& recent = *new Recent;  // It is never freed, since a GPU's report may come at exit.
  const std::lock_guard<std::mutex> lock(recent.mutex);
  if (Clock::now() - recent.since >= std::chrono::seconds(1)) {
    recent.since = Clock::now();
    recent.lines.clear();
  }
  const std::string line = Describe(fault, for_gradient);
  if (recent.lines.size() < kLinesPerSecond && recent.lines.insert(line).second) {
    std::fprintf(stderr, "jax_embag: %s\n", line.c_str());
  }
}

}  // namespace embag
