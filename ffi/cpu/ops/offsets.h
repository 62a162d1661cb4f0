// Checks a batch's offsets and ids, and finds the bag that holds a position.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numeric>
#include <type_traits>

#include "ffi/common/types.h"

namespace embag {

struct OffsetSummary {
  bool valid;       // they start at 0, never decrease, and end at or before num_ids
  int64_t longest;  // the most ids in a bag, if they never decrease
};

inline OffsetSummary Summarize(const BagCSR& bags) {
  if (!bags.offsets) return {true, bags.bag_size};
  // Branch-free, so that it vectorises. A negative offset or length sets the sign bit.
  uint32_t signs = 0;
  int32_t longest = 0;
  for (int64_t bag = 0; bag < bags.num_bags; ++bag) {
    const auto end = static_cast<uint32_t>(bags.offsets[bag + 1]);
    const uint32_t length = end - static_cast<uint32_t>(bags.offsets[bag]);
    signs |= end | length;
    longest = std::max(longest, static_cast<int32_t>(length));
  }
  return {bags.offsets[0] == 0 && signs >> 31 == 0 && bags.End() <= bags.num_ids, longest};
}

inline BagCSR ValidOrEmpty(BagCSR bags) {
  if (!Summarize(bags).valid) {
    bags.offsets = nullptr;
    bags.num_bags = 0;
  }
  return bags;
}

inline int64_t BagAt(const BagCSR& bags, int64_t position) {
  return FirstOf(bags.num_bags, [&](int64_t bag) { return bags.Begin(bag + 1) > position; });
}

// Sets out[position] to that position's bag, for bags [first, last): the offsets [0, 2, 2, 3] give
// [0, 0, 2]. A loop over a short bag's positions would mispredict its end, so this writes
// whole chunks, and the next bag overwrites the excess.
inline void WriteBagIds(const BagCSR bags, int64_t first, int64_t last, int32_t* out) {
  const int64_t begin = bags.Begin(first), end = bags.Begin(last);
  if (!bags.offsets && bags.bag_size == 1) return std::iota(out + begin, out + end, first);
  constexpr int64_t kChunk = 16;
  for (int64_t bag = first, at = begin; bag < last; ++bag) {
    const int64_t next = bags.Begin(bag + 1);
    if (next + kChunk > end) {
      std::fill(out + at, out + next, int32_t(bag));
    } else {
      do std::fill_n(out + at, kChunk, int32_t(bag));
      while ((at += kChunk) < next);
    }
    at = next;
  }
}

// BagCSR::IsValid in the ids' type rather than in int64, so that a loop over ids can be vectorised.
template <typename Id>
class IsValidId {
  using Bits = std::make_unsigned_t<Id>;

 public:
  explicit IsValidId(const BagCSR& bags)
      : limit_(std::min<uint64_t>(bags.num_rows, Bits{std::numeric_limits<Id>::max()} + 1)),
        padding_(static_cast<uint64_t>(bags.padding) < limit_ ? bags.padding : limit_) {}

  bool operator()(Bits id) const { return (id < limit_) & (id != padding_); }

 private:
  Bits limit_;
  Bits padding_;  // limit_ if the padding id lies outside the table, and so may not fit Bits
};

}  // namespace embag
