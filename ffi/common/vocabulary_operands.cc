#include "ffi/common/operands.h"

namespace embag {
namespace {

Key* AsKeys(Buffer buffer, const char* name) {
  return reinterpret_cast<Key*>(AsUint32(buffer, name, Size(buffer) / 2 * 2));
}

Buckets AsBuckets(Buffer buffer, const char* name) {
  const int64_t count = Size(buffer) / kBucketSlots;
  Require(count > 0 && count <= kMaxVocabularyRows && (count & (count - 1)) == 0, name,
          "have a power of two of buckets");
  return {AsUint32(buffer, name, count * kBucketSlots), static_cast<uint32_t>(count - 1)};
}

FindJob AsFindJob(Buffer keys, Buffer index, Buffer raw) {
  const int64_t num_rows = Size(keys) / 2, num_ids = Size(raw) / 2;
  Require(num_rows > 0 && num_rows <= kMaxVocabularyRows, "the keys", "have 1 to 2^30 rows");
  Require(num_ids <= kMaxIds, "a call", "have at most 2^31 - 2 ids");
  return {AsKeys(keys, "the keys"), static_cast<uint32_t>(num_rows), AsBuckets(index, "the index"),
          AsKeys(raw, "the raw ids"), num_ids};
}

// The vocabulary's arrays are the first results.
InsertJob AsInsertJob(const Frame& f, Buffer raw) {
  const auto [keys, index, last_used, free_rows, counts, clock, hand, num_free] = f.Results<8>();
  InsertJob job;
  job.find = AsFindJob(keys, index, raw);
  job.last_used = AsUint32(last_used, "the times of last use", job.find.num_rows);
  job.free_rows = AsInt32(free_rows, "the free rows", job.find.num_rows);
  job.counts = AsBuckets(counts, "the counts");
  job.clock = AsUint32(clock, "the clock", 1);
  job.hand = AsUint32(hand, "the hand", 1);
  job.num_free = AsUint32(num_free, "the number of free rows", 1);
  job.min_count = f.Attribute<uint32_t>("min_count");
  job.evicts = f.Attribute<bool>("evicts");
  return job;
}

const Span* AsSpans(Buffer buffer, int64_t count) {
  return reinterpret_cast<const Span*>(AsInt32(buffer, "the spans", 2 * count));
}

}  // namespace

FindJob MakeFindJob(const Frame& f) {
  const auto [keys, index, raw, rows] = f.Expect<3, 1>();
  FindJob job = AsFindJob(keys, index, raw);
  job.rows = AsInt32(rows, "the result", job.num_ids);
  return job;
}

InsertJob MakeInsertJob(const Frame& f) {
  f.Check(10, 10, {2, 8});
  const auto [raw, used] = f.Operands<2>();
  const Buffer rows = f.out[8], new_rows = f.out[9];
  InsertJob job = AsInsertJob(f, raw);
  job.used = AsInt32(used, "the number of ids in use", 1);
  job.find.rows = AsInt32(rows, "the result", job.find.num_ids);
  job.new_rows = AsInt32(new_rows, "the new rows", job.find.num_ids);
  return job;
}

FindInSpansJob MakeFindInSpansJob(const Frame& f) {
  const auto [keys, index, raw, spans, old_rows, rows] = f.Expect<5, 1>({4, 1});
  FindJob find = AsFindJob(keys, index, raw);
  find.rows = AsInt32(rows, "the result", find.num_ids);
  const auto shape = spans.dimensions();
  Require(shape.size() == 3, "the spans", "have the shape [parts, spans, 2]");
  return {find, AsSpans(spans, shape[0] * shape[1]), shape[0], shape[1]};
}

InsertSpansJob MakeInsertSpansJob(const Frame& f) {
  f.Check(12, 10, {2, 10});
  const auto [raw, spans] = f.Operands<2>();
  const Buffer list = f.out[8], length = f.out[9];
  Require(Size(list) <= kMaxIds, "the list", "have at most 2^31 - 2 elements");
  InsertSpansJob job;
  job.insert = AsInsertJob(f, raw);
  job.num_spans = Size(spans) / 2;
  job.spans = AsSpans(spans, job.num_spans);
  job.first_row = f.Attribute<int32_t>("first_row");
  job.capacity = Size(list);
  job.list = AsInt32(list, "the list", job.capacity);
  job.length = AsInt32(length, "the list's length", 1);
  return job;
}

}  // namespace embag
