// A step on entries that are not sorted.
//
// The entries are dealt into parts that share no row, and each part is one task, which stays in the
// cache from there on. A part of a short table or of narrow rows is summed without a sort. Any
// other part is sorted by itself, because wide rows are read faster in order. Either way a row's
// entries are added in their own order, so no result depends on the threads.
#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "ffi/cpu/isa.h"
#include "ffi/cpu/ops/deal.h"
#include "ffi/cpu/ops/feature_rows.h"
#include "ffi/cpu/ops/ops.h"
#include "ffi/cpu/ops/step.h"

namespace embag {
namespace {

constexpr int64_t kNarrowBytes = 128;
// A larger part is always sorted. Threads can then share a popular row, and they sum it in pieces,
// with less rounding error.
constexpr int64_t kMostUnsortedEntries = 1 << 15;
constexpr int64_t kMostUnsortedBytes = 1 << 20;  // of a part's sums

// Hands out uninitialised arrays from one allocation.
class Arena {
 public:
  // There is room for `bytes`, in up to 8 arrays.
  explicit Arena(int64_t bytes) : storage_(bytes + 8 * kAlignment), next_(storage_.data()) {}

  template <typename T>
  T* Take(int64_t count) {
    const int64_t bytes = (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    return reinterpret_cast<T*>(std::exchange(next_, next_ + bytes));
  }

 private:
  AlignedBytes storage_;
  char* next_;
};

// Gives an entry's payload. That is its position if there are weights, and otherwise its bag's row
// in the features' view.
class Payloads {
 public:
  Payloads(const Entries& entries, const FeatureRows& rows)
      : given_(entries), row_of_bag_(rows.of_bag.get()), num_bags_(rows.num_bags) {}

  uint32_t At(int64_t position) const { return given_.weights ? position : RowAt(position); }

  // Turns payloads into entries, in place.
  template <typename Sum>
  Entries Resolve(int32_t* payloads, int64_t size, Arena& arena) const {
    if (!given_.weights) return {size, payloads};
    Sum* weights = arena.Take<Sum>(size);
    for (int64_t i = 0; i < size; ++i) {
      weights[i] = static_cast<const Sum*>(given_.weights)[payloads[i]];
      payloads[i] = RowAt(payloads[i]);
    }
    return {size, payloads, weights};
  }

 private:
  uint32_t RowAt(int64_t position) const {
    const uint32_t bag = given_.bag_ids[position];
    return !row_of_bag_ ? bag : bag < num_bags_ ? row_of_bag_[bag] : -1;
  }

  Entries given_;
  const uint32_t* row_of_bag_;
  uint32_t num_bags_;
};

// Numbers a part's rows from 1, in the order in which they first occur, and returns their count. It
// sets rows[number] to each row, and keys[i] to the number of entry i's. `cells` is a hash table of
// 2^bits zeros. Without kHashes, it has a cell for each row that the part spans.
template <bool kHashes>
int32_t NumberRows(const Part part, const Entry* entries, int bits, uint16_t* cells, uint32_t* rows,
                   uint32_t* keys) {
  uint32_t next = 1;
  for (int64_t i = 0; i < part.size(); ++i) {
    const uint32_t row = RowOf(entries[i]);
    uint32_t cell = row - part.first_row;
    if constexpr (kHashes) {
      rows[0] = row;  // An empty cell holds 0, and so ends the search.
      cell = row * 0x9e3779b9u >> (32 - bits);
      while (rows[cells[cell]] != row) cell = (cell + 1) & ((1u << bits) - 1);
    }
    // A branch on whether the row is new would often be mispredicted.
    const uint32_t old = cells[cell], is_new = old == 0;
    rows[next] = row;
    keys[i] = cells[cell] = old | (next & -is_new);
    next += is_new;
  }
  return next - 1;
}

// In the next two functions, the job's values are the features' view.
template <typename Sum>
void StepUnsorted(StepJob job, const Payloads& payloads, const Part& part, const Entry* entries,
                  Threads& threads) {
  const int64_t size = part.size();
  const int row_bits = BitsOf(part.last_row - part.first_row);
  const bool hashes = row_bits > BitsOf(size) + 4;
  const int bits = hashes ? BitsOf(size) + 3 : row_bits;
  Arena arena((2 << bits) + (size + 2) * (13 + sizeof(Sum)));
  auto* cells = arena.Take<uint16_t>(1 << bits);
  auto *rows = arena.Take<uint32_t>(size + 2), *keys = arena.Take<uint32_t>(size);
  std::fill_n(cells, 1 << bits, 0);
  int32_t count =
      (hashes ? NumberRows<true> : NumberRows<false>)(part, entries, bits, cells, rows, keys);
  auto* bag_ids = arena.Take<int32_t>(size);
  std::copy_n(entries, size, bag_ids);  // The payloads are the low halves.

  const DenseView values = job.runs.values;
  const AlignedBytes storage(count * values.RowBytes());
  const DenseView sums{storage.data(), values.type, count, values.width};
  std::memset(sums.data, 0, sums.Bytes());
  const CoalesceJob adding{keys, payloads.Resolve<Sum>(bag_ids, size, arena), values, {}};
  ActiveKernels().coalesce(adding, 0, size, sums, arena.Take<uint8_t>(count));
  job.runs = {count, &count, rows + 1, nullptr, {}, sums, nullptr, job.runs.scale};
  StepSomeRuns(job, threads);
}

template <typename Sum>
void StepSorted(StepJob job, const Payloads& payloads, const Part& part, Entry* entries,
                Threads& threads) {
  const int64_t size = part.size();
  Arena arena((size + 1) * (20 + sizeof(Sum)));
  const Entry* sorted = SortPart(part, entries, arena.Take<Entry>(size));
  auto* rows = arena.Take<uint32_t>(size + 1);
  int32_t *offsets = arena.Take<int32_t>(size + 1), *bag_ids = arena.Take<int32_t>(size), count = 0;
  // The loop does not branch on the data: a run's fields are overwritten until a new row starts.
  for (int64_t i = 0, previous = -1; i < size; ++i) {
    const Entry entry = sorted[i];
    rows[count] = RowOf(entry);
    offsets[count] = i;
    bag_ids[i] = entry;
    count += RowOf(entry) != std::exchange(previous, RowOf(entry));
  }
  offsets[count] = size;
  const Entries resolved = payloads.Resolve<Sum>(bag_ids, size, arena);
  job.runs = {count, &count, rows, offsets, resolved, job.runs.values, nullptr, job.runs.scale};
  StepSomeRuns(job, threads);
}

bool NeedsNoSort(const Part& part, int64_t row_bytes) {
  const int64_t height = part.last_row - part.first_row + int64_t{1};
  const bool is_short = height <= part.size() && height * row_bytes <= kMostUnsortedBytes;
  return part.size() <= kMostUnsortedEntries && (is_short || row_bytes <= kNarrowBytes);
}

template <typename Sum>
void Step(const EntriesStepJob& given, Threads& threads) {
  StepJob job = given.step;
  const FeatureRows features(job.runs.values, given.columns);
  const Payloads payloads(job.runs.entries, features);
  job.runs.values = features.view;
  const auto entry_at = [payloads, keys = given.keys](int64_t position) {
    return Entry{keys[position] - 1} << 32 | payloads.At(position);
  };
  const int64_t size = WithoutUnusedTail(given.keys, job.runs.entries.size);
  // XLA would give all tables' steps the same scratch, and so run small ones one after another.
  const AlignedBytes storage(size * sizeof(Entry));
  auto* dealt = reinterpret_cast<Entry*>(storage.data());
  std::vector<Part> parts = Deal(size, job.num_rows, entry_at, dealt, threads);
  // The largest go first, so that the threads finish together.
  std::stable_partition(parts.begin(), parts.end(),
                        [](const Part& part) { return part.size() > 2 * kEntriesPerPart; });
  const int64_t bytes = size * (kSortBytesPerEntry + BytesPerRun(job));
  ParallelFor(threads, bytes, parts.size(), [&](int64_t task) {
    const Part& part = parts[task];
    if (NeedsNoSort(part, features.view.RowBytes())) {
      StepUnsorted<Sum>(job, payloads, part, dealt + part.begin, threads);
    } else {
      StepSorted<Sum>(job, payloads, part, dealt + part.begin, threads);
    }
  });
}

}  // namespace

void StepEntries(const EntriesStepJob& job, Threads& threads) {
  if (job.step.num_rows == 0) return;
  const StepVisits visits(job.step);
  (job.step.runs.values.type == Float::kF64 ? Step<double> : Step<float>)(job, threads);
}

}  // namespace embag
