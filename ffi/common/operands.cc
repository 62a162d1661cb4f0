#include "ffi/common/operands.h"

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

void RequireLimits(int64_t num_ids, int64_t num_bags, int64_t num_rows) {
  Require(num_ids <= kMaxIds && num_bags <= kMaxIds, "a call",
          "have at most 2^31 - 2 ids and as many bags");
  Require(num_rows <= kMaxRows, "a table", "have at most 2^32 - 1 rows");
}

Bags AsBags(const BagOperands& operands, int64_t num_rows) {
  const auto shape = operands.ids.dimensions();
  Bags bags;
  bags.ids = operands.ids.untyped_data();
  bags.wide_ids = AreWide(operands.ids);
  bags.num_ids = Size(operands.ids);
  if (Size(operands.offsets) == 0) {
    Require(shape.size() == 2, "ids", "have two axes when there are no offsets");
    bags.num_bags = shape[0];
    bags.bag_size = shape[1];
  } else {
    Require(shape.size() == 1, "ids", "have one axis when there are offsets");
    bags.num_bags = Size(operands.offsets) - 1;
    bags.offsets = AsInt32(operands.offsets, "offsets", bags.num_bags + 1);
  }
  RequireLimits(bags.num_ids, bags.num_bags, num_rows);
  bags.num_rows = num_rows;
  bags.has_padding = operands.has_padding;
  if (operands.has_padding) bags.padding = operands.padding;
  return bags;
}

PoolJob MakePoolJob(const BagOperands& bags, Buffer table, Buffer weights, Buffer out,
                    Float sum_type, bool poison) {
  PoolJob job;
  job.table = AsMatrix(table, "the table");
  job.bags = AsBags(bags, job.table.rows);
  job.out = AsPooled(out, "the result", job.bags, job.table);
  job.sum_type = sum_type;
  job.weights = AsFactors(weights, "weights", job.bags.num_ids, sum_type);
  job.poison = poison;
  return job;
}

GradientJob MakeGradientJob(const BagOperands& bags, Buffer cotangent, Buffer out, Float sum_type) {
  GradientJob job;
  job.out = AsMatrix(out, "the result");
  job.bags = AsBags(bags, job.out.rows);
  job.cotangent = AsPooled(cotangent, "the cotangent", job.bags, job.out);
  job.sum_type = sum_type;
  return job;
}

}  // namespace

PoolJob MakeSumJob(const BagOperands& bags, Buffer table, Buffer weights, Buffer divisors,
                   Buffer out, bool poison) {
  const Float sum_type = SumType(table, weights, divisors, out);
  PoolJob job = MakePoolJob(bags, table, weights, out, sum_type, poison);
  job.divisors = AsFactors(divisors, "divisors", job.bags.num_bags, sum_type);
  return job;
}

PoolJob MakeMaxJob(const BagOperands& bags, Buffer table, Buffer weights, Buffer out,
                   Buffer winners, bool poison) {
  PoolJob job = MakePoolJob(bags, table, weights, out, SumType(table, weights, out), poison);
  if (Size(winners) > 0) job.winners = AsInt32(winners, "winners", Size(out));
  return job;
}

GradientJob MakeSumGradientJob(const BagOperands& bags, Buffer cotangent, Buffer weights,
                               Buffer divisors, Buffer out) {
  const Float sum_type = SumType(cotangent, weights, divisors, out);
  GradientJob job = MakeGradientJob(bags, cotangent, out, sum_type);
  job.weights = AsFactors(weights, "weights", job.bags.num_ids, sum_type);
  job.divisors = AsFactors(divisors, "divisors", job.bags.num_bags, sum_type);
  return job;
}

GradientJob MakeMaxGradientJob(const BagOperands& bags, Buffer cotangent, Buffer winners,
                               Buffer out) {
  GradientJob job = MakeGradientJob(bags, cotangent, out, SumType(cotangent, out));
  job.winners = AsInt32(winners, "winners", Size(cotangent));
  return job;
}

MultiJob MakeMultiJob(Buffer ids, const Buffers& tables, Buffer joined, bool poison) {
  MultiJob job{ids.untyped_data(), AreWide(ids), {}, AsMatrix(joined, "the joined rows"), poison};
  const auto shape = ids.dimensions();
  Require(shape.size() == 2 && shape[0] == job.joined.rows &&
              shape[1] == static_cast<int64_t>(tables.size()),
          "ids", "have a row per sample and a column per table");
  int64_t width = 0;
  for (const Buffer& buffer : tables) {
    const Matrix& table = job.tables.emplace_back(AsMatrix(buffer, "a table"));
    RequireLimits(shape[0], shape[0], table.rows);
    Require(table.type == job.joined.type, "a table", "have the joined rows' type");
    width += table.width;
  }
  Require(width == job.joined.width, "the joined rows", "be as wide as the tables together");
  return job;
}

PutJob MakePutJob(const BagOperands& bags, Buffer table, Buffer rows, Buffer out) {
  PutJob job;
  job.table = AsInPlace(table, out, "the table");
  job.bags = AsBags(bags, job.table.rows);
  Require(!job.bags.offsets && job.bags.bag_size == 1, "ids", "be one column");
  job.rows = AsRows(rows, "the rows");
  Require(job.rows.type == job.table.type && job.rows.rows == job.bags.num_ids &&
              (Size(out) == 0 || job.rows.rows == 0 || job.rows.width == job.table.width),
          "the rows", "be one for each id, and like the table's");
  return job;
}

RowDotJob MakeRowDotJob(const BagOperands& bags, Buffer table, Buffer cotangent, Buffer divisors,
                        Buffer out) {
  RowDotJob job;
  job.table = AsMatrix(table, "the table");
  job.bags = AsBags(bags, job.table.rows);
  job.cotangent = AsPooled(cotangent, "the cotangent", job.bags, job.table);
  job.out = AsPerId(out, job.bags, job.table);
  Require(job.cotangent.type == job.out.type, "the cotangent", "have the result's type");
  job.divisors = AsFactors(divisors, "divisors", job.bags.num_bags, job.out.type);
  return job;
}

NormJob MakeNormJob(const BagOperands& bags, Buffer table, Buffer out, double p) {
  Require(p > 0, "the norm's order", "be positive");
  NormJob job;
  job.table = AsMatrix(table, "the table");
  job.bags = AsBags(bags, job.table.rows);
  job.out = AsPerId(out, job.bags, job.table);
  job.p = p;
  return job;
}

CountJob MakeIdBagJob(Buffer offsets, Buffer out) {
  Require(Size(offsets) > 0, "offsets", "have a closing offset");
  Bags bags;
  bags.num_ids = Size(out);
  bags.num_bags = Size(offsets) - 1;
  bags.offsets = AsInt32(offsets, "offsets", Size(offsets));
  RequireLimits(bags.num_ids, bags.num_bags, 0);
  return {bags, AsInt32(out, "the result", bags.num_ids)};
}

CountJob MakeIdCountJob(const BagOperands& operands, Buffer height, Buffer out) {
  const Bags bags = AsBags(operands, AsMatrix(height, "the height").width);
  return {bags, AsInt32(out, "the result", bags.num_ids)};
}

CountJob MakeBagSizeJob(const BagOperands& operands, Buffer height, Buffer out) {
  const Bags bags = AsBags(operands, AsMatrix(height, "the height").width);
  return {bags, AsInt32(out, "the result", bags.num_bags)};
}

}  // namespace embag
