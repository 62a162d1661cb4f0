#include "ffi/common/operands.h"

#include <algorithm>

namespace embag {
namespace {

// A matrix with a row per bag.
Matrix AsPooled(Buffer buffer, const char* name, const Bags& bags, const Matrix& table) {
  const Matrix matrix = AsMatrix(buffer, name);
  Require(matrix.rows == bags.num_bags && matrix.width == table.width, name,
          "have a row per bag, as wide as the table");
  return matrix;
}

// A result with an element per id, in a type that sums of the table's elements can run in.
Matrix AsPerId(Buffer out, const Bags& bags, const Matrix& table) {
  const Float type = FloatType(out, "the result");
  Require(Size(out) == bags.num_ids, "the result", "have an element per id");
  Require(SizeOf(type) >= 4 && SizeOf(type) >= SizeOf(table.type), "the result",
          "be at least as wide as float32 and the table's type");
  return {out.untyped_data(), type, bags.num_ids, 1};
}

template <typename... Buffers>
Float SumType(Buffers... buffers) {
  return ((buffers.element_type() == DataType::F64) || ...) ? Float::kF64 : Float::kF32;
}

bool AreWide(Buffer ids) {
  const DataType type = ids.element_type();
  Require(type == DataType::S32 || type == DataType::S64, "ids", "be int32 or int64");
  return type == DataType::S64;
}

void RequireLimits(int64_t num_ids, int64_t num_bags) {
  Require(num_ids <= kMaxIds && num_bags <= kMaxIds, "a call",
          "have at most 2^31 - 2 ids and as many bags");
}

Bags AsBags(const Frame& f, int64_t num_rows) {
  const Buffer ids = f.in[0], offsets = f.in[1];
  const auto shape = ids.dimensions();
  Bags bags;
  bags.ids = ids.untyped_data();
  bags.wide_ids = AreWide(ids);
  bags.num_ids = Size(ids);
  if (Size(offsets) == 0) {
    Require(shape.size() == 2, "ids", "have two axes when there are no offsets");
    bags.num_bags = shape[0];
    bags.bag_size = shape[0] == 0 ? 1 : shape[1];  // Without bags, it could be anything.
  } else {
    Require(shape.size() == 1, "ids", "have one axis when there are offsets");
    bags.num_bags = Size(offsets) - 1;
    bags.offsets = AsInt32(offsets, "offsets", bags.num_bags + 1);
  }
  RequireLimits(bags.num_ids, bags.num_bags);
  bags.num_rows = num_rows;
  bags.has_padding = f.Attribute<bool>("has_padding");
  if (bags.has_padding) bags.padding = f.Attribute<int64_t>("padding");
  return bags;
}

PoolJob MakePoolJob(const Frame& f, Float sum_type) {
  PoolJob job;
  job.table = AsMatrix(f.in[2], "the table");
  job.bags = AsBags(f, job.table.rows);
  job.out = AsPooled(f.out[0], "the result", job.bags, job.table);
  job.sum_type = sum_type;
  job.weights = AsFactors(f.in[3], "weights", job.bags.num_ids, sum_type);
  job.poison = f.Attribute<bool>("poison");
  return job;
}

GradientJob MakeGradientJob(const Frame& f, Float sum_type) {
  GradientJob job;
  job.out = AsMatrix(f.out[0], "the result");
  job.bags = AsBags(f, job.out.rows);
  job.cotangent = AsPooled(f.in[2], "the cotangent", job.bags, job.out);
  job.sum_type = sum_type;
  return job;
}

MultiJob JoinedTables(Buffer ids, const Buffers& tables, Buffer joined, bool poison) {
  MultiJob job{ids.untyped_data(), AreWide(ids), {}, AsMatrix(joined, "the joined rows"), poison};
  const auto shape = ids.dimensions();
  Require(shape.size() == 2 && shape[0] == job.joined.rows &&
              shape[1] == static_cast<int64_t>(tables.size()),
          "ids", "have a row per sample and a column per table");
  RequireLimits(shape[0], shape[0]);
  int64_t width = 0;
  for (const Buffer& buffer : tables) {
    const Matrix& table = job.tables.emplace_back(AsMatrix(buffer, "a table"));
    Require(table.type == job.joined.type, "a table", "have the joined rows' type");
    width += table.width;
  }
  Require(width == job.joined.width, "the joined rows", "be as wide as the tables together");
  return job;
}

}  // namespace

PoolJob MakeSumJob(const Frame& f) {
  f.Expect(5, 1);
  PoolJob job = MakePoolJob(f, SumType(f.in[2], f.in[3], f.in[4], f.out[0]));
  job.divisors = AsFactors(f.in[4], "divisors", job.bags.num_bags, job.sum_type);
  return job;
}

PoolJob MakeMaxJob(const Frame& f) {
  f.Expect(4, 2);
  PoolJob job = MakePoolJob(f, SumType(f.in[2], f.in[3], f.out[0]));
  if (Size(f.out[1]) > 0) job.winners = AsInt32(f.out[1], "winners", Size(f.out[0]));
  return job;
}

GradientJob MakeSumGradientJob(const Frame& f) {
  f.Expect(5, 1);
  GradientJob job = MakeGradientJob(f, SumType(f.in[2], f.in[3], f.in[4], f.out[0]));
  job.weights = AsFactors(f.in[3], "weights", job.bags.num_ids, job.sum_type);
  job.divisors = AsFactors(f.in[4], "divisors", job.bags.num_bags, job.sum_type);
  return job;
}

GradientJob MakeMaxGradientJob(const Frame& f) {
  f.Expect(4, 1);
  GradientJob job = MakeGradientJob(f, SumType(f.in[2], f.out[0]));
  job.winners = AsInt32(f.in[3], "winners", Size(f.in[2]));
  return job;
}

PutJob MakePutJob(const Frame& f) {
  f.Expect(4, 1, {2, 1});
  PutJob job;
  job.table = AsRows(f.out[0], "the table");
  job.bags = AsBags(f, job.table.rows);
  Require(!job.bags.offsets && job.bags.bag_size == 1, "ids", "be one column");
  job.rows = AsRows(f.in[3], "the rows");
  Require(job.rows.type == job.table.type && job.rows.rows == job.bags.num_ids &&
              (Size(f.out[0]) == 0 || job.rows.rows == 0 || job.rows.width == job.table.width),
          "the rows", "be one for each id, and like the table's");
  return job;
}

RowDotJob MakeRowDotJob(const Frame& f) {
  f.Expect(5, 1);
  RowDotJob job;
  job.table = AsMatrix(f.in[2], "the table");
  job.bags = AsBags(f, job.table.rows);
  job.cotangent = AsPooled(f.in[3], "the cotangent", job.bags, job.table);
  job.out = AsPerId(f.out[0], job.bags, job.table);
  Require(job.cotangent.type == job.out.type, "the cotangent", "have the result's type");
  job.divisors = AsFactors(f.in[4], "divisors", job.bags.num_bags, job.out.type);
  return job;
}

NormJob MakeNormJob(const Frame& f) {
  f.Expect(3, 1);
  NormJob job;
  job.table = AsMatrix(f.in[2], "the table");
  job.bags = AsBags(f, job.table.rows);
  job.out = AsPerId(f.out[0], job.bags, job.table);
  job.p = f.Attribute<double>("p");
  Require(job.p > 0, "the norm's order", "be positive");
  return job;
}

CountJob MakeIdCountJob(const Frame& f) {
  f.Expect(3, 1);
  const Bags bags = AsBags(f, AsHeight(f.in[2]));
  return {bags, AsInt32(f.out[0], "the result", bags.num_ids)};
}

CountJob MakeBagSizeJob(const Frame& f) {
  f.Expect(3, 1);
  const Bags bags = AsBags(f, AsHeight(f.in[2]));
  return {bags, AsInt32(f.out[0], "the result", bags.num_bags)};
}

CountJob MakeIdBagJob(const Frame& f) {
  f.Expect(1, 1);
  Require(Size(f.in[0]) > 0, "offsets", "have a closing offset");
  Bags bags;
  bags.num_ids = Size(f.out[0]);
  bags.num_bags = Size(f.in[0]) - 1;
  bags.offsets = AsInt32(f.in[0], "offsets", bags.num_bags + 1);
  RequireLimits(bags.num_ids, bags.num_bags);
  return {bags, AsInt32(f.out[0], "the result", bags.num_ids)};
}

MultiJob MakeMultiJob(const Frame& f) {
  f.Expect(std::max<size_t>(f.in.size(), 2), 1);
  const Buffers tables(f.in.begin() + 1, f.in.end());
  return JoinedTables(f.in[0], tables, f.out[0], f.Attribute<bool>("poison"));
}

MultiJob MakeMultiGradientJob(const Frame& f) {
  f.Expect(2, std::max<size_t>(f.out.size(), 1));
  return JoinedTables(f.in[0], f.out, f.in[1], false);
}

}  // namespace embag
