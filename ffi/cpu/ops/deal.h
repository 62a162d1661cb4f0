// Deals a gradient's entries into parts that share no row, and are small enough for the cache,
// and sorts one part.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "ffi/cpu/parallel.h"

namespace embag {

// An entry is `row << 32 | payload`. The payload is the entry's position or its bag.
using Entry = uint64_t;
inline uint32_t RowOf(Entry entry) { return entry >> 32; }

// A part, its spare array and one digit's counters should fit easily in the second-level cache.
inline constexpr int64_t kEntriesPerPart = 4096;
inline constexpr int kMaxBinBits = 10, kMaxDigitBits = 11;
// Sorting an entry takes about as long as streaming this many bytes.
inline constexpr int64_t kSortBytesPerEntry = 128;

inline int BitsOf(uint64_t value) { return value == 0 ? 0 : 64 - __builtin_clzll(value); }

// Entries [begin, end), whose rows lie in [first_row, last_row].
struct Part {
  int64_t begin, end;
  uint32_t first_row, last_row;
  int64_t num_runs = 0;

  int64_t size() const { return end - begin; }
};

// Copies the entries to `to`, grouped into bins by their rows' top bits, and drops those whose rows
// lie outside the table. A bin keeps its entries' order. Returns the parts, each of which is one
// bin, or several neighbours of at most kEntriesPerPart entries in all. They do not depend on the
// threads.
template <typename EntryAt>
std::vector<Part> Deal(int64_t size, int64_t num_rows, EntryAt entry_at, Entry* to,
                       Threads& threads) {
  const int bin_bits = size < 2 * kEntriesPerPart ? 0 : std::min(BitsOf(size / 256), kMaxBinBits);
  const int shift = std::max(BitsOf(num_rows - 1) - bin_bits, 0);
  const int64_t bins = ((num_rows - 1) >> shift) + 1, stride = bins + 32;
  const int64_t shares =
      std::min(TaskCount(threads, size * kSortBytesPerEntry), 2 * threads.Count());
  std::vector<uint32_t> counts(std::max<int64_t>(shares, 1) * stride);
  // Calls visit(entry, its bin's counter in the entry's share).
  const auto for_entries = [&](auto visit) {
    ParallelFor(threads, size * kSortBytesPerEntry, counts.size() / stride, [&](int64_t share) {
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
inline Entry* SortPart(const Part& part, Entry* from, Entry* to) {
  const int64_t size = part.size();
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

// Returns `size` less the trailing blocks of zero keys, which are a batch's unused capacity.
inline int64_t WithoutUnusedTail(const uint32_t* keys, int64_t size) {
  constexpr int64_t kBlock = 64;
  while (size >= kBlock &&
         !std::accumulate(keys + size - kBlock, keys + size, 0u, std::bit_or<>())) {
    size -= kBlock;
  }
  return size;
}

}  // namespace embag
