// The CPU's one sort, for dense gradients, for counts of ids, and for row-sparse gradients.
//
// The entries are first dealt into parts by the top bits of their rows. Each part is then one task,
// which sorts it in the cache on only the bits in which its rows differ. So the ids of a short
// table inside a tall stack cost one counting pass. The sort is stable, so its result does not
// depend on the threads.

#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "ffi/cpu/ops/deal.h"
#include "ffi/cpu/ops/offsets.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

// Writes each run of a sorted part as `row << 32 | offset`, and returns their number. The runs may
// overwrite the entries.
int64_t FindRuns(const Part part, const Entry* sorted, Entry* runs) {
  // The loop does not branch on the data: runs[count] is overwritten until a new row starts.
  int64_t count = 0, previous = -1;
  for (int64_t i = 0; i < part.size(); ++i) {
    const int64_t row = RowOf(sorted[i]);
    runs[count] = Entry(row) << 32 | (part.begin + i);
    count += row != previous;
    previous = row;
  }
  return count;
}

void CopyPayloads(int64_t first, const Entry* sorted, int64_t count, int32_t* to) {
  std::transform(sorted, sorted + count, to + first, [](Entry entry) { return int32_t(entry); });
}

// Sorts `size` entries, fills the rows and offsets of `runs`, and returns the number of runs. It
// needs 8 bytes of scratch per entry. entry_at(position) gives an entry, with a row outside the
// table to drop it. place(first, sorted, count) receives the sorted entries [first, first + count).
template <typename EntryAt, typename Place>
int64_t SortIntoRuns(int64_t size, int64_t num_rows, void* scratch, const SortedGrad runs,
                     Threads& threads, EntryAt entry_at, Place place) {
  auto* dealt = static_cast<Entry*>(scratch);
  std::vector<Part> parts;
  if (num_rows > 0) parts = Deal(size, num_rows, entry_at, dealt, threads);
  const int64_t kept = parts.empty() ? 0 : parts.back().end;
  ParallelFor(threads, kept * kSortBytesPerEntry, parts.size(), [&](int64_t task) {
    Part& part = parts[task];
    // A thread's allocator tends to reuse this memory for its next part, so it stays in the cache.
    const std::unique_ptr<Entry[]> spare(new Entry[part.size()]);
    const Entry* sorted = SortPart(part, dealt + part.begin, spare.get());
    place(part.begin, sorted, part.size());
    part.num_runs = FindRuns(part, sorted, dealt + part.begin);
  });

  std::vector<int64_t> first_runs{0};
  for (const Part& part : parts) first_runs.push_back(first_runs.back() + part.num_runs);
  ParallelFor(threads, first_runs.back() * kOverheadBytes, parts.size(), [&](int64_t task) {
    const Part& part = parts[task];
    const Entry* found = dealt + part.begin;
    std::transform(found, found + part.num_runs, runs.rows + first_runs[task], RowOf);
    CopyPayloads(first_runs[task], found, part.num_runs, runs.offsets);
  });
  runs.offsets[first_runs.back()] = kept;
  return first_runs.back();
}

// Sets to[first + i] to the element of `from` that the payload of sorted[i] names.
template <typename T>
void Permute(int64_t first, const Entry* sorted, int64_t count, const void* from, void* to) {
  for (int64_t i = 0; from && i < count; ++i) {
    static_cast<T*>(to)[first + i] = static_cast<const T*>(from)[uint32_t(sorted[i])];
  }
}

}  // namespace

SortedBags SortBags(const BagCSR& bags, void* scratch, Threads& threads) {
  static_assert(kScratchBytesPerId >= kSortScratchBytesPerId + 4 * sizeof(int32_t));
  const int64_t slots = bags.End() + 1;
  auto* bag_at = static_cast<int32_t*>(scratch) + slots * kSortScratchBytesPerId / sizeof(int32_t);
  WriteBagIds(bags, 0, bags.num_bags, bag_at);
  SortedGrad runs;
  runs.entries.bag_ids = bag_at + slots;
  runs.offsets = bag_at + 2 * slots;
  runs.rows = reinterpret_cast<uint32_t*>(bag_at + 3 * slots);
  const auto entry_at = [bags](int64_t position) {
    const int64_t id = bags.Id(position);
    return Entry(bags.IsValid(id) ? id : kMaxRows) << 32 | position;
  };
  runs.capacity = SortIntoRuns(bags.End(), bags.num_rows, scratch, runs, threads, entry_at,
                               [&](auto... part) { CopyPayloads(part..., runs.entries.bag_ids); });
  runs.entries.size = runs.offsets[runs.capacity];
  return {runs, bag_at, scratch};
}

void SortEntries(const SortJob& job, void* scratch, Threads& threads) {
  const Entries in = job.entries, out = job.out.entries;
  // If an entry has nothing but its bag, that is the payload. Otherwise its position is.
  const bool only_bags = !in.weights && !in.position_in_bag;
  const auto entry_at = [only_bags, keys = job.keys, bag_ids = in.bag_ids](int64_t position) {
    return Entry{keys[position] - 1} << 32 | uint32_t(only_bags ? bag_ids[position] : position);
  };
  const auto place = [&](auto... part) {
    if (only_bags) return CopyPayloads(part..., out.bag_ids);
    Permute<int32_t>(part..., in.bag_ids, out.bag_ids);
    Permute<int32_t>(part..., in.position_in_bag, out.position_in_bag);
    const auto permute = job.weight_type == Float::kF64 ? Permute<double> : Permute<float>;
    permute(part..., in.weights, out.weights);
  };
  const SortedGrad runs = job.out;
  const int64_t count = *runs.count = SortIntoRuns(
      WithoutUnusedTail(job.keys, in.size), job.num_rows, scratch, runs, threads, entry_at, place);

  const int64_t kept = runs.offsets[count], dropped = in.size - kept,
                bytes = SizeOf(job.weight_type);
  std::fill(runs.rows + count, runs.rows + runs.capacity, uint32_t(job.num_rows));
  std::fill(runs.offsets + count, runs.offsets + runs.capacity + 1, int32_t(kept));
  std::fill_n(out.bag_ids + kept, dropped, -1);
  if (out.position_in_bag) std::fill_n(out.position_in_bag + kept, dropped, 0);
  if (out.weights) std::fill_n(static_cast<char*>(out.weights) + kept * bytes, dropped * bytes, 0);
}

}  // namespace embag
