// A vocabulary under churn against a map, and then with garbage in every array. Spans too.
#include <algorithm>
#include <map>
#include <set>
#include <stdexcept>

#include "ffi/cpu/ops/ops.h"
#include "tests/native/case.h"

namespace embag::check {
namespace {

using Words = std::vector<uint32_t>;

struct Vocabulary {
  Vocabulary(uint32_t rows, uint32_t buckets)
      : num_rows(rows),
        mask(buckets - 1),
        keys(Words(2 * rows)),
        index(Words(buckets * kBucketSlots)),
        last_used(Words(rows)),
        free_rows(Words(rows)),
        counts(Words(buckets * kBucketSlots)),
        scalars(Words{0, 0, rows}) {
    for (uint32_t row = 0; row < rows; ++row) free_rows.As<uint32_t>()[row] = row;
  }

  InsertJob JobFor(const Memory& raw, const Memory& rows, const Memory& new_rows) const {
    InsertJob job;
    job.find = {keys.As<Key>(), num_rows,        {index.As<uint32_t>(), mask},
                raw.As<Key>(),  raw.bytes() / 8, rows.As<int32_t>()};
    job.last_used = last_used.As<uint32_t>();
    job.free_rows = free_rows.As<int32_t>();
    job.counts = {counts.As<uint32_t>(), mask};
    job.clock = scalars.As<uint32_t>();
    job.hand = job.clock + 1;
    job.num_free = job.clock + 2;
    job.new_rows = new_rows.As<int32_t>();
    return job;
  }

  uint32_t num_rows, mask;
  Memory keys, index, last_used, free_rows, counts, scalars;
};

void Spoil(Case& c, const Vocabulary& v) {
  for (const Memory* array : {&v.index, &v.last_used, &v.free_rows, &v.counts, &v.scalars}) {
    for (int64_t i = 0; i < array->bytes() / 4; ++i) {
      if (c.OneIn(3)) array->As<uint32_t>()[i] = c.Garbage(v.num_rows, false);
    }
  }
}

void Churn(Case& c) {
  const uint32_t num_rows = 1 + std::min<int64_t>(c.sizes.rows, 3000);
  uint32_t buckets = 1;
  while (buckets * 8 < num_rows) buckets *= 2;
  const Vocabulary vocabulary(num_rows, buckets);
  const uint32_t min_count = 1 + c.OneIn(3), calls = 4;
  const int64_t count = std::min<int64_t>(c.sizes.ids, 20'000);
  std::map<uint64_t, int32_t> row_of;
  std::map<int32_t, uint64_t> key_of;
  for (uint32_t call = 0; call < calls; ++call) {
    std::vector<uint64_t> keys(count);
    for (uint64_t& key : keys) key = c.Below(2 * num_rows) << (c.OneIn(2) ? 40 : 0);
    const Memory raw(keys), rows(4 * count), new_rows(4 * count);
    InsertJob job = vocabulary.JobFor(raw, rows, new_rows);
    const int32_t used = c.OneIn(4) ? c.Garbage(count, false) : count;
    job.used = &used;
    job.min_count = min_count;
    job.evicts = !c.OneIn(4);
    if (call == calls - 1) Spoil(c, vocabulary);
    InsertKeys(job, c.threads);
    if (call == calls - 1) return;

    const std::set<uint64_t> named(keys.begin(),
                                   keys.begin() + std::clamp<int64_t>(used, 0, count));
    for (int64_t i = 0; i < count; ++i) {
      const int32_t row = job.new_rows[i];
      if (row < 0) continue;
      if (key_of.count(row)) {
        if (named.count(key_of[row]) || !job.evicts || key_of.size() < num_rows) {
          throw std::runtime_error("a key was evicted that should have kept its row");
        }
        row_of.erase(key_of[row]);
      }
      if (!row_of.emplace(keys[i], row).second) throw std::runtime_error("a key got a second row");
      key_of[row] = keys[i];
    }
    std::vector<int32_t> found(count), inserted(count, -1);
    for (int64_t i = 0; i < count; ++i) {
      found[i] = row_of.count(keys[i]) ? row_of[keys[i]] : -1;
      if (i < used) inserted[i] = found[i];
    }
    c.Expect("inserted", rows, inserted);
    FindKeys(job.find, c.threads);
    c.Expect("found", rows, found);
  }
}

// Spans of a batch against a plain insertion of their keys. The spans and the list's length may be
// garbage, and the list may be too short.
void Spans(Case& c) {
  const uint32_t num_rows = 1 + std::min<int64_t>(c.sizes.rows, 3000);
  const Vocabulary by_spans(num_rows, 512), plain(num_rows, 512);
  const int64_t count = std::min<int64_t>(c.sizes.ids, 20'000), capacity = c.Below(count + 1);
  std::vector<uint64_t> keys(count), chosen;
  for (uint64_t& key : keys) key = c.Below(2 * num_rows);
  std::vector<int32_t> bounds(6);
  for (int32_t& bound : bounds) bound = c.OneIn(4) ? c.Garbage(count, false) : c.Below(count + 1);
  std::vector<bool> is_inside(count);
  for (int span = 0; span < 3; ++span) {
    const int64_t stop = std::min<int64_t>(bounds[2 * span + 1], count);
    for (int64_t i = std::max(bounds[2 * span], 0); i < stop; ++i) {
      is_inside[i] = true;
      if (chosen.size() < keys.size()) chosen.push_back(keys[i]);
    }
  }
  const int32_t used = chosen.size();
  chosen.resize(count);
  const Memory raw(keys), gathered(chosen), spans(bounds), rows(4 * count), new_rows(4 * count);
  InsertJob reference = plain.JobFor(gathered, rows, new_rows);
  reference.used = &used;
  InsertKeys(reference, c.threads);

  int32_t length = c.OneIn(4) ? c.Garbage(capacity, false) : 0;
  std::vector<int32_t> listed(std::clamp<int64_t>(length, 0, capacity), -1);
  for (int64_t i = 0; i < count; ++i) {
    if (reference.new_rows[i] >= 0) listed.push_back(reference.new_rows[i] + 5);
  }
  listed.resize(capacity, -1);
  const Memory list(std::vector<int32_t>(capacity, -1)), found(std::vector<int32_t>(count, -7));
  const InsertJob job = by_spans.JobFor(raw, found, new_rows);
  InsertSpans({job, spans.As<Span>(), 3, 5, list.As<int32_t>(), capacity, &length}, c.threads);
  c.Expect("listed", list, listed);

  FindKeys(plain.JobFor(raw, rows, new_rows).find, c.threads);
  std::vector<int32_t> expected(rows.As<int32_t>(), rows.As<int32_t>() + count);
  for (int64_t i = 0; i < count; ++i) {
    if (!is_inside[i] || expected[i] < 0) expected[i] = -7;
  }
  FindInSpans({job.find, spans.As<Span>(), 1, 3}, c.threads);
  c.Expect("found in spans", found, expected);
}

}  // namespace

std::vector<Check> VocabularyChecks() { return {{"vocabulary", Churn}, {"spans", Spans}}; }

}  // namespace embag::check
