// Applies a vocabulary to some spans of a batch, at the cost of those spans alone.
// jax_embag/_primitives/key_spans.py has the references.
#include <algorithm>
#include <vector>

#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

Span Clamped(Span span, int64_t num_ids) {
  const int32_t start = std::clamp<int64_t>(span.start, 0, num_ids);
  return {start, static_cast<int32_t>(std::clamp<int64_t>(span.stop, start, num_ids))};
}

}  // namespace

void FindInSpans(const FindInSpansJob& job, Threads& threads) {
  std::vector<int32_t> found;
  for (int64_t part = 0; part < job.num_parts; ++part) {
    const int64_t part_size = job.find.num_ids / job.num_parts;
    for (int64_t i = 0; i < job.num_spans; ++i) {
      const auto [start, stop] = Clamped(job.spans[part * job.num_spans + i], part_size);
      const int64_t first = part * part_size + start;
      found.resize(stop - start);
      FindJob find = job.find;
      find.raw += first;
      find.num_ids = found.size();
      find.rows = found.data();
      FindKeys(find, threads);
      int32_t* rows = job.find.rows + first;
      for (size_t k = 0; k < found.size(); ++k) rows[k] = found[k] < 0 ? rows[k] : found[k];
    }
  }
}

void InsertSpans(const InsertSpansJob& job, Threads& threads) {
  const FindJob& batch = job.insert.find;
  std::vector<Key> keys;
  for (int64_t i = 0; i < job.num_spans; ++i) {
    const auto [start, stop] = Clamped(job.spans[i], batch.num_ids);
    // Only spans that overlap could hold more ids than the batch.
    const int64_t count = std::min<int64_t>(stop - start, batch.num_ids - keys.size());
    keys.insert(keys.end(), batch.raw + start, batch.raw + start + count);
  }
  const int32_t used = keys.size();
  std::vector<int32_t> rows(used), new_rows(used);
  InsertJob insert = job.insert;
  insert.find.raw = keys.data();
  insert.find.num_ids = used;
  insert.find.rows = rows.data();
  insert.used = &used;
  insert.new_rows = new_rows.data();
  InsertKeys(insert, threads);

  int64_t length = std::clamp<int64_t>(*job.length, 0, job.capacity);
  for (const int32_t row : new_rows) {
    if (row >= 0 && length < job.capacity) job.list[length++] = int64_t{row} + job.first_row;
  }
  *job.length = length;
}

}  // namespace embag
