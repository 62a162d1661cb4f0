#include "ffi/common/operands.h"

#include <algorithm>
#include <cstring>

namespace embag {
namespace {

DenseView AsQuantizedTable(Buffer buffer, int64_t bits, int64_t width) {
  const auto shape = buffer.dimensions();
  Require(bits == 8 || bits == 4 || bits == 2, "bits", "be 8, 4 or 2");
  Require(shape.size() == 2 && shape[0] <= kMaxRows && 0 <= width && width <= kMaxWidth &&
              shape[1] == (width * bits + 7) / 8 + ScaleAndOffsetBytes(bits),
          "a quantized table", "have rows of its codes, a scale and an offset");
  const Float type = bits == 8 ? Float::kQ8 : bits == 4 ? Float::kQ4 : Float::kQ2;
  return {buffer.untyped_data(), type, shape[0], width, shape[1]};
}

// A table that is only read. A uint8 table is quantized, and has the attributes `bits` and `width`.
DenseView AsLookupTable(const Frame& f, Buffer buffer) {
  if (buffer.element_type() != DataType::U8) return AsDenseView(buffer, "the table");
  const int64_t bits = f.Attribute<int64_t>("bits"), width = f.Attribute<int64_t>("width");
  return AsQuantizedTable(buffer, bits, width);
}

DenseView AsPooled(Buffer buffer, const char* name, const BagCSR& bags, const DenseView& table) {
  const DenseView matrix = AsDenseView(buffer, name);
  Require(matrix.rows == bags.num_bags && matrix.width == table.width, name,
          "have a row per bag, as wide as the table");
  return matrix;
}

DenseView AsPerId(Buffer out, const BagCSR& bags, const DenseView& table) {
  const Float type = FloatType(out, "the result");
  Require(Size(out) == bags.num_ids, "the result", "have an element per id");
  Require(SizeOf(type) >= 4 && SizeOf(type) >= SizeOf(table.type), "the result",
          "be at least as wide as float32 and the table's type");
  return {out.untyped_data(), type, bags.num_ids, 1};
}

template <typename... Buffers>
Float AccumulationType(Buffers... buffers) {
  return ((buffers.element_type() == DataType::F64) || ...) ? Float::kF64 : Float::kF32;
}

void RequireLimits(int64_t num_ids, int64_t num_bags) {
  Require(num_ids <= kMaxIds && num_bags <= kMaxIds, "a call",
          "have at most 2^31 - 2 ids and as many bags");
}

void SetOffsets(BagCSR& bags, Buffer offsets) {
  if (Size(offsets) > 0) {
    bags.num_bags = Size(offsets) - 1;
    bags.offsets = AsInt32(offsets, "offsets", Size(offsets));
  }
  RequireLimits(bags.num_ids, bags.num_bags);
}

BagCSR AsUnpaddedBags(Buffer ids, Buffer offsets, int64_t num_rows) {
  const auto shape = ids.dimensions();
  BagCSR bags{ids.untyped_data(), AreWide(ids), Size(ids)};
  if (Size(offsets) == 0) {
    Require(shape.size() == 2, "ids", "have two axes when there are no offsets");
    bags.num_bags = shape[0];
    bags.bag_size = shape[0] == 0 ? 1 : shape[1];  // With no bags, shape[1] has no bound.
  } else {
    Require(shape.size() == 1, "ids", "have one axis when there are offsets");
  }
  SetOffsets(bags, offsets);
  bags.num_rows = num_rows;
  return bags;
}

BagCSR AsBags(const Frame& f, Buffer ids, Buffer offsets, int64_t num_rows) {
  BagCSR bags = AsUnpaddedBags(ids, offsets, num_rows);
  bags.has_padding = f.Attribute<bool>("has_padding");
  if (bags.has_padding) bags.padding = f.Attribute<int64_t>("padding");
  bags.offsets_checked = f.Attribute<bool>("offsets_checked");
  return bags;
}

PoolJob AsPoolJob(const Frame& f, Float accumulation_type) {
  const auto [ids, offsets, table, weights] = f.Operands<4>();
  const auto [pooled] = f.Results<1>();
  PoolJob job;
  job.table = AsLookupTable(f, table);
  job.bags = AsBags(f, ids, offsets, job.table.rows);
  job.out = AsPooled(pooled, "the result", job.bags, job.table);
  job.accumulation_type = accumulation_type;
  job.weights = AsOptionalFloats(weights, "weights", job.bags.num_ids, accumulation_type);
  job.nan_on_bad_id = f.Attribute<bool>("nan_on_bad_id");
  return job;
}

GradientJob AsGradientJob(const Frame& f, Float accumulation_type) {
  const auto [ids, offsets, cotangent] = f.Operands<3>();
  const auto [gradient] = f.Results<1>();
  GradientJob job;
  job.out = AsDenseView(gradient, "the result");
  job.bags = AsBags(f, ids, offsets, job.out.rows);
  job.cotangent = AsPooled(cotangent, "the cotangent", job.bags, job.out);
  job.accumulation_type = accumulation_type;
  return job;
}

CountJob AsCountJob(const Frame& f, int64_t BagCSR::* length) {
  const auto [ids, offsets, height, counts] = f.Expect<3, 1>();
  const BagCSR bags = AsBags(f, ids, offsets, AsHeight(height));
  return {bags, AsInt32(counts, "the result", bags.*length)};
}

MultiTakeJob AsMultiTakeJob(Buffer ids, const Buffers& tables, Buffer joined, bool nan_on_bad_id) {
  MultiTakeJob job{
      ids.untyped_data(), AreWide(ids), {}, AsDenseView(joined, "the joined rows"), nan_on_bad_id};
  const auto shape = ids.dimensions();
  Require(shape.size() == 2 && shape[0] == job.joined.rows &&
              shape[1] == static_cast<int64_t>(tables.size()),
          "ids", "have a row per sample and a column per table");
  RequireLimits(shape[0], shape[0]);
  int64_t width = 0;
  for (const Buffer& buffer : tables) {
    const DenseView& table = job.tables.emplace_back(AsDenseView(buffer, "a table"));
    Require(table.type == job.joined.type, "a table", "have the joined rows' type");
    width += table.width;
  }
  Require(width == job.joined.width, "the joined rows", "be as wide as the tables together");
  return job;
}

// The attribute `blocks` lists the joined matrix's blocks from left to right, as pairs of a part's
// number and a width. [1, 4, 0, 8, 1, 4] puts part 0 between the two halves of part 1.
ColumnsJob AsColumnsJob(const Frame& f, const Buffers& parts, Buffer joined, bool splits) {
  ColumnsJob job{{}, AsDenseView(joined, "the joined rows"), splits};
  std::vector<DenseView> untaken;  // each part's columns that no block has yet; `joined` is last
  for (const Buffer& part : parts) untaken.push_back(AsDenseView(part, "a part"));
  untaken.push_back(job.joined);
  const auto take = [&](DenseView& columns, int64_t width) {
    Require(0 <= width && width <= columns.width && columns.rows == job.joined.rows &&
                columns.type == job.joined.type,
            "the parts", "fit the joined rows");
    const DenseView block = columns.Block(0, 0, columns.rows, width);
    columns = columns.Block(0, columns.rows > 0 ? width : 0, columns.rows, columns.width - width);
    return block;
  };
  const auto blocks = f.Attribute<ffi::Span<const int64_t>>("blocks");
  for (size_t i = 0; i + 1 < blocks.size(); i += 2) {
    Require(static_cast<uint64_t>(blocks[i]) < parts.size(), "a block", "name a part");
    job.blocks.push_back(
        {take(untaken[blocks[i]], blocks[i + 1]), take(untaken.back(), blocks[i + 1])});
  }
  for (const DenseView& columns : untaken)
    Require(columns.width == 0, "the blocks", "cover every column");
  return job;
}

}  // namespace

PoolJob MakeSumJob(const Frame& f) {
  const auto [ids, offsets, table, weights, divisors, sums] = f.Expect<5, 1>();
  PoolJob job = AsPoolJob(f, AccumulationType(table, weights, divisors, sums));
  job.divisors = AsOptionalFloats(divisors, "divisors", job.bags.num_bags, job.accumulation_type);
  return job;
}

PoolJob MakeMaxJob(const Frame& f) {
  const auto [ids, offsets, table, weights, maxima, argmax] = f.Expect<4, 2>();
  PoolJob job = AsPoolJob(f, AccumulationType(table, weights, maxima));
  if (Size(argmax) > 0) job.out_argmax = AsInt32(argmax, "the argmax", Size(maxima));
  return job;
}

GradientJob MakeSumGradientJob(const Frame& f) {
  const auto [ids, offsets, cotangent, weights, divisors, gradient] = f.Expect<5, 1>();
  GradientJob job = AsGradientJob(f, AccumulationType(cotangent, weights, divisors, gradient));
  job.weights = AsOptionalFloats(weights, "weights", job.bags.num_ids, job.accumulation_type);
  job.divisors = AsOptionalFloats(divisors, "divisors", job.bags.num_bags, job.accumulation_type);
  return job;
}

GradientJob MakeMaxGradientJob(const Frame& f) {
  const auto [ids, offsets, cotangent, argmax, gradient] = f.Expect<4, 1>();
  GradientJob job = AsGradientJob(f, AccumulationType(cotangent, gradient));
  job.argmax = AsInt32(argmax, "the argmax", Size(cotangent));
  return job;
}

PutJob MakePutJob(const Frame& f) {
  const auto [ids, old_table, rows, table] = f.Expect<3, 1>({1, 1});
  const DenseView new_rows = AsRows(rows, "the rows");
  PutJob job{{ids.untyped_data(), AreWide(ids), Size(ids), Size(ids)},
             AsTable(table, "the table", new_rows.width),
             new_rows};
  RequireLimits(Size(ids), Size(ids));
  job.bags.bag_size = 1;
  job.bags.num_rows = job.table.rows;
  Require(job.rows.type == job.table.type && (job.rows.rows == Size(ids) || job.rows.rows == 1) &&
              (Size(table) == 0 || job.rows.rows == 0 || job.rows.width == job.table.width),
          "the rows", "be one for each id or one for all, and like the table's");
  if (job.rows.rows == 1) job.rows.stride = 0;
  return job;
}

RowDotJob MakeRowDotJob(const Frame& f) {
  const auto [ids, offsets, table, cotangent, divisors, dots] = f.Expect<5, 1>();
  RowDotJob job;
  job.table = AsLookupTable(f, table);
  job.bags = AsBags(f, ids, offsets, job.table.rows);
  job.cotangent = AsPooled(cotangent, "the cotangent", job.bags, job.table);
  job.out = AsPerId(dots, job.bags, job.table);
  Require(job.cotangent.type == job.out.type, "the cotangent", "have the result's type");
  job.divisors = AsOptionalFloats(divisors, "divisors", job.bags.num_bags, job.out.type);
  return job;
}

NormJob MakeNormJob(const Frame& f) {
  const auto [ids, offsets, table, norms] = f.Expect<3, 1>();
  NormJob job;
  job.table = AsLookupTable(f, table);
  job.bags = AsBags(f, ids, offsets, job.table.rows);
  job.out = AsPerId(norms, job.bags, job.table);
  job.p = f.Attribute<double>("p");
  job.factor = f.Attribute<double>("factor");
  Require(job.p > 0, "the norm's order", "be positive");
  return job;
}

CountJob MakeIdCountJob(const Frame& f) { return AsCountJob(f, &BagCSR::num_ids); }
CountJob MakeBagSizeJob(const Frame& f) { return AsCountJob(f, &BagCSR::num_bags); }

EntriesJob MakeEntriesJob(const Frame& f) {
  const auto [ids, offsets, weights, divisors, height, keys, bag_ids, out_weights, positions] =
      f.Expect<5, 4>();
  EntriesJob job;
  GradientJob& in = job.gradient;
  in.bags = AsBags(f, ids, offsets, AsHeight(height));
  const Float type = in.accumulation_type = AccumulationType(out_weights);
  const int64_t size = job.out.size = in.bags.num_ids;
  in.weights = AsOptionalFloats(weights, "weights", size, type);
  in.divisors = AsOptionalFloats(divisors, "divisors", in.bags.num_bags, type);
  job.keys = AsUint32(keys, "the keys", size);
  job.out.bag_ids = AsInt32(bag_ids, "the bag ids", size);
  job.out.weights = AsOptionalFloats(out_weights, "the entries' weights", size, type);
  if (Size(positions) > 0) job.out.position_in_bag = AsInt32(positions, "the positions", size);
  return job;
}

MultiTakeJob MakeMultiTakeJob(const Frame& f) {
  f.Check(std::max<size_t>(f.in.size(), 2), 1);
  const auto [ids] = f.Operands<1>();
  const auto [joined] = f.Results<1>();
  const Buffers tables(f.in.begin() + 1, f.in.end());
  return AsMultiTakeJob(ids, tables, joined, f.Attribute<bool>("nan_on_bad_id"));
}

MultiTakeJob MakeMultiTakeTransposeJob(const Frame& f) {
  f.Check(2, std::max<size_t>(f.out.size(), 1));
  const auto [ids, cotangent] = f.Operands<2>();
  return AsMultiTakeJob(ids, f.out, cotangent, false);
}

FeatureJob MakeFeatureJob(const Frame& f) {
  const auto [ids, offsets, weights, features, out_ids, out_offsets, out_weights] =
      f.Expect<4, 3>();
  FeatureJob job;
  job.source = {ids.untyped_data(), AreWide(ids), Size(ids)};
  SetOffsets(job.source, offsets);
  job.shared_offsets = f.Attribute<bool>("shared_offsets");
  job.nan_on_bad_id = f.Attribute<bool>("nan_on_bad_id");

  constexpr int64_t kFields = sizeof(Feature) / sizeof(uint32_t);
  const int64_t count = job.num_features = Size(features) / kFields, bags = Size(out_offsets) - 1;
  job.features = reinterpret_cast<Feature*>(AsUint32(features, "the features", count * kFields));
  Require(count > 0 && bags >= 0 && bags % count == 0, "the joined offsets",
          "have a bag for each sample and feature");
  job.num_samples = bags / count;
  job.capacity = Size(out_ids);
  RequireLimits(job.capacity, bags);
  Require(AreWide(out_ids) == job.source.wide_ids, "the joined ids", "have the type of the ids");
  job.out_ids = out_ids.untyped_data();
  job.out_offsets = AsInt32(out_offsets, "the joined offsets", bags + 1);

  job.weight_type = AccumulationType(out_weights);
  job.weights = AsOptionalFloats(weights, "weights", Size(ids), job.weight_type);
  job.out_weights =
      AsOptionalFloats(out_weights, "the joined weights", job.capacity, job.weight_type);
  Require(!job.out_weights || job.weights || Size(ids) == 0, "weights", "be given");
  return job;
}

// Each part has the five operands of MakeSumJob, and a record in the attribute `parts`. The
// attribute `starts` has the first column of each feature of each part in turn.
PoolColumnsJob MakePoolColumnsJob(const Frame& f) {
  struct Record {
    int64_t features, width, bits, has_padding, padding, nan_on_bad_id;
  };
  const auto records = f.Attribute<ffi::Span<const int64_t>>("parts");
  const auto starts = f.Attribute<ffi::Span<const int64_t>>("starts");
  const size_t count = records.size() * sizeof(int64_t) / sizeof(Record);
  Require(count * sizeof(Record) == records.size() * sizeof(int64_t), "parts", "be whole records");
  f.Check(5 * count, 1);
  const DenseView joined = AsDenseView(f.out[0], "the joined rows");
  PoolColumnsJob job;
  std::vector<std::pair<int64_t, int64_t>> spans;  // each feature's start and width
  const int64_t* next_start = starts.begin();
  for (size_t i = 0; i < count; ++i) {
    Record record;
    std::memcpy(&record, records.begin() + i * sizeof record / sizeof(int64_t), sizeof record);
    const auto [ids, offsets, table, weights, divisors] = f.Operands<5>(5 * i);
    PoolJob pool;
    pool.table = table.element_type() == DataType::U8
                     ? AsQuantizedTable(table, record.bits, record.width)
                     : AsDenseView(table, "the table");
    pool.bags = AsUnpaddedBags(ids, offsets, pool.table.rows);
    pool.bags.has_padding = record.has_padding;
    if (record.has_padding) pool.bags.padding = record.padding;
    pool.nan_on_bad_id = record.nan_on_bad_id;
    pool.out = joined;
    const Float type = pool.accumulation_type =
        AccumulationType(table, weights, divisors, f.out[0]);
    pool.weights = AsOptionalFloats(weights, "weights", pool.bags.num_ids, type);
    pool.divisors = AsOptionalFloats(divisors, "divisors", pool.bags.num_bags, type);
    Require(record.features <= starts.end() - next_start, "starts", "list every feature");
    job.parts.push_back({pool, AsColumns(next_start, record.features, pool.table.width, joined)});
    Require(pool.bags.num_bags == joined.rows * record.features, "a part",
            "have a bag for each sample and feature");
    for (int64_t left = record.features; left > 0; --left) {
      spans.emplace_back(*next_start++, pool.table.width);
    }
  }
  std::sort(spans.begin(), spans.end());
  int64_t covered = 0;
  for (const auto& [start, width] : spans) covered = start == covered ? start + width : -1;
  Require(covered == joined.width && next_start == starts.end(), "the features",
          "cover each column once");
  return job;
}

ColumnsJob MakeJoinColumnsJob(const Frame& f) {
  f.Check(f.in.size(), 1);
  return AsColumnsJob(f, f.in, f.out[0], false);
}

ColumnsJob MakeSplitColumnsJob(const Frame& f) {
  f.Check(1, f.out.size());
  return AsColumnsJob(f, f.out, f.in[0], true);
}

StackJob MakeStackJob(const Frame& f) {
  f.Check(std::max<size_t>(f.in.size(), 1), 1);
  StackJob job{{}, static_cast<char*>(f.out[0].untyped_data()), int64_t(f.out[0].size_bytes())};
  int64_t total = 0;
  for (const Buffer& table : f.in) {
    job.tables.emplace_back(static_cast<const char*>(table.untyped_data()), table.size_bytes());
    total += table.size_bytes();
  }
  Require(total <= job.out_bytes, "the result", "have room for all the tables");
  return job;
}

}  // namespace embag
