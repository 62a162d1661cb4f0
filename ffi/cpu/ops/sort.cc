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

#include "ffi/cpu/ops/offsets.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

// An entry is `row << 32 | payload`. The payload is the entry's position or its bag.
using Entry = uint64_t;
uint32_t RowOf(Entry entry) { return entry >> 32; }

// A part, its spare array and one digit's counters should fit easily in the second-level cache.
constexpr int64_t kEntriesPerPart = 4096;
constexpr int kMaxDigitBits = 11, kMaxBinBits = 10;
// Sorting an entry takes about as long as streaming this many bytes.
constexpr int64_t kBytesPerEntry = 128;

int BitsOf(uint64_t value) { return value == 0 ? 0 : 64 - __builtin_clzll(value); }

// Entries [begin, end), whose rows lie in [first_row, last_row].
struct Part {
  int64_t begin, end;
  uint32_t first_row, last_row;
  int64_t num_runs = 0;
};

// Copies the entries to `to`, grouped into bins by their rows' top bits, and drops those whose rows
// lie outside the table. Returns the parts, each of which is one or more neighbouring bins.
template <typename EntryAt>
std::vector<Part> Deal(int64_t size, int64_t num_rows, EntryAt entry_at, Entry* to,
                       Threads& threads) {
  const int bin_bits = size < 2 * kEntriesPerPart ? 0 : std::min(BitsOf(size / 256), kMaxBinBits);
  const int shift = std::max(BitsOf(num_rows - 1) - bin_bits, 0);
  const int64_t bins = ((num_rows - 1) >> shift) + 1, stride = bins + 32;
  const int64_t shares = std::min(TaskCount(threads, size * kBytesPerEntry), 2 * threads.Count());
  std::vector<uint32_t> counts(std::max<int64_t>(shares, 1) * stride);
  // Calls visit(entry, its bin's counter in the entry's share).
  const auto for_entries = [&](auto visit) {
    ParallelFor(threads, size * kBytesPerEntry, counts.size() / stride, [&](int64_t share) {
      const auto at = entry_at;
      const int64_t count = counts.size() / stride, rows = num_rows, by = shift;
      uint32_t* counters = &counts[share * stride];
      for (int64_t i = size * share / count, end = size * (share + 1) / count; i < end; ++i) {
        if (const Entry entry = at(i); RowOf(entry) < rows)
          visit(entry, counters[entry >> 32 >> by]);
      }
    });
  };
  for_entries([](Entry, uint32_t& count) { ++count; });

  std::vector<Part> parts;
  for (int64_t bin = 0, start = 0; bin < bins; ++bin) {
    const int64_t begin = start;
    for (size_t at = bin; at < counts.size(); at += stride)
      start += std::exchange(counts[at], start);
    if (start == begin) continue;
    if (parts.empty() || start - parts.back().begin > kEntriesPerPart) {
      parts.push_back({begin, begin, static_cast<uint32_t>(bin << shift), 0});
    }
    parts.back().end = start;
    parts.back().last_row = std::min((bin + 1) << shift, num_rows) - 1;
  }
  for_entries([to](Entry entry, uint32_t& place) { to[place++] = entry; });
  return parts;
}

// A radix sort from the lowest digit up. It returns whichever of the two arrays holds the result.
const Entry* SortPart(const Part& part, Entry* from, Entry* to) {
  const int64_t size = part.end - part.begin;
  const int bits = BitsOf(part.last_row - part.first_row);
  if (bits == 0 || size < 2) return from;
  const int most = std::clamp(BitsOf(size), 6, kMaxDigitBits), passes = (bits + most - 1) / most;
  const int digit_bits = (bits + passes - 1) / passes;
  const uint32_t digits = 1u << digit_bits, first_row = part.first_row;
  const auto digit = [=](Entry entry, int shift) {
    return (RowOf(entry) - first_row) >> shift & (digits - 1);
  };
  uint32_t counts[1 << kMaxDigitBits], places[1 << kMaxDigitBits];
  std::fill_n(counts, digits, 0);
  for (int64_t i = 0; i < size; ++i) ++counts[digit(from[i], 0)];
  for (int shift = 0;; shift += digit_bits, std::swap(from, to)) {
    std::exclusive_scan(counts, counts + digits, places, 0u);
    if (shift + digit_bits >= bits) {
      for (int64_t i = 0; i < size; ++i) to[places[digit(from[i], shift)]++] = from[i];
      return to;
    }
    std::fill_n(counts, digits, 0);
    for (int64_t i = 0; i < size; ++i) {
      const Entry entry = from[i];
      to[places[digit(entry, shift)]++] = entry;
      ++counts[digit(entry, shift + digit_bits)];
    }
  }
}

// Writes each run of a sorted part as `row << 32 | offset`, and returns their number. The runs may
// overwrite the entries.
int64_t FindRuns(const Part part, const Entry* sorted, Entry* runs) {
  // The loop does not branch on the data: runs[count] is overwritten until a new row starts.
  int64_t count = 0, previous = -1;
  for (int64_t i = 0; i < part.end - part.begin; ++i) {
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
  ParallelFor(threads, kept * kBytesPerEntry, parts.size(), [&](int64_t task) {
    Part& part = parts[task];
    // A thread's allocator tends to reuse this memory for its next part, so it stays in the cache.
    const std::unique_ptr<Entry[]> spare(new Entry[part.end - part.begin]);
    const Entry* sorted = SortPart(part, dealt + part.begin, spare.get());
    place(part.begin, sorted, part.end - part.begin);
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

// Returns `size` less the trailing blocks of zero keys, which are a batch's unused capacity.
int64_t WithoutUnusedTail(const uint32_t* keys, int64_t size) {
  constexpr int64_t kBlock = 64;
  while (size >= kBlock &&
         !std::accumulate(keys + size - kBlock, keys + size, 0u, std::bit_or<>())) {
    size -= kBlock;
  }
  return size;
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
