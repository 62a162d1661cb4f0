#include "ffi/cpu/ops/transpose.h"

#include <algorithm>
#include <utility>

#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

// 2048 counters and as many lines being written stay in the first two cache levels.
constexpr int kMaxDigitBits = 11;

template <typename Id>
int64_t MakeKeys(const Bags bags, uint64_t* keys, int32_t* bag_at) {
  const auto* ids = static_cast<const Id*>(bags.ids);
  int64_t count = 0, position = 0;
  for (int64_t bag = 0; bag < bags.num_bags; ++bag) {
    for (const int64_t end = bags.Begin(bag + 1); position < end; ++position) {
      const int64_t id = ids[position];
      bag_at[position] = bag;
      keys[count] = static_cast<uint64_t>(id) << 32 | position;
      count += bags.Counts(id);
    }
  }
  return count;
}

// A stable radix sort on only the bits that a row number needs. Leaves the result in `keys`.
void SortByRow(uint64_t*& keys, uint64_t*& spare, int64_t count, int64_t num_rows) {
  if (count < 2 || num_rows < 2) return;
  const int bits = 64 - __builtin_clzll(num_rows - 1);
  const int passes = (bits + kMaxDigitBits - 1) / kMaxDigitBits;
  const int digit_bits = (bits + passes - 1) / passes;
  const uint32_t mask = (1u << digit_bits) - 1;
  for (int shift = 32; shift < 32 + bits; shift += digit_bits) {
    const uint64_t* from = keys;
    uint64_t* to = spare;
    uint32_t next[1 << kMaxDigitBits];
    std::fill_n(next, mask + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++next[from[i] >> shift & mask];
    for (uint32_t digit = 0, start = 0; digit <= mask; ++digit) {
      start += std::exchange(next[digit], start);
    }
    for (int64_t i = 0; i < count; ++i) to[next[from[i] >> shift & mask]++] = from[i];
    std::swap(keys, spare);
  }
}

}  // namespace

Transposed Transpose(const Bags& bags, void* scratch) {
  static_assert(kScratchBytesPerId == 2 * sizeof(uint64_t) + 4 * sizeof(int32_t));
  const int64_t slots = bags.End() + 1;
  auto* keys = static_cast<uint64_t*>(scratch);
  auto* spare = keys + slots;
  auto* bag_at = reinterpret_cast<int32_t*>(spare + slots);
  auto* entry_bags = bag_at + slots;
  auto* offsets = entry_bags + slots;
  auto* rows = reinterpret_cast<uint32_t*>(offsets + slots);

  const int64_t count =
      bags.wide_ids ? MakeKeys<int64_t>(bags, keys, bag_at) : MakeKeys<int32_t>(bags, keys, bag_at);
  SortByRow(keys, spare, count, bags.num_rows);

  // Branch-free, since run lengths are unpredictable: a slot is rewritten until a run claims it.
  int64_t runs = 0, previous = -1;
  for (int64_t entry = 0; entry < count; ++entry) {
    const int64_t row = keys[entry] >> 32;
    entry_bags[entry] = bag_at[static_cast<uint32_t>(keys[entry])];
    rows[runs] = row;
    offsets[runs] = entry;
    runs += row != previous;
    previous = row;
  }
  offsets[runs] = count;
  return {count, runs, rows, offsets, entry_bags, keys, spare};
}

}  // namespace embag
