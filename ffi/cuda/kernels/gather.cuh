// The loop at the heart of every sum and maximum: it reads the rows that a range of ids names.
#pragma once

#include <algorithm>

#include "ffi/cuda/kernels/rows.cuh"
#include "ffi/cuda/kernels/segments.cuh"

namespace embag::cuda {

inline constexpr uint32_t kSkippedRow = kMaxRows;

// Reads a lookup's ids. It checks them by BagCSR's rules, but uses 32-bit arithmetic for int32 ids,
// which takes a GPU half the instructions.
struct BagIds {
  const void* ids;
  bool wide;
  uint32_t no_padding;  // 1 if no id can be padding. As a bool, it would cost instructions.
  uint64_t padding;
  uint64_t height;  // Read as unsigned, a negative id is not below it.

  explicit BagIds(const BagCSR& bags)
      : ids(bags.ids),
        wide(bags.wide_ids),
        no_padding(!bags.has_padding || (!wide && bags.padding != int32_t(bags.padding))),
        padding(bags.padding),
        height(wide ? bags.num_rows : std::min(bags.num_rows, int64_t{1} << 31)) {}

  // Sets `rows` to the range's first N ids, with kSkippedRow for an id that is not valid or lies
  // past the range's end. Sets `bad` if an id lies outside the table and is not padding.
  template <int N>
  EMBAG_DEVICE void ReadRows(Range range, Pack<uint32_t, N>& rows, uint32_t& bad) const {
    wide ? ReadAs<uint64_t>(range, rows, bad) : ReadAs<uint32_t>(range, rows, bad);
  }

  template <typename Id, int N>
  EMBAG_DEVICE void ReadAs(Range range, Pack<uint32_t, N>& rows, uint32_t& bad) const {
    const Id* first = static_cast<const Id*>(ids) + range.begin;
    Id given[N];
    EMBAG_UNROLL for (unsigned i = 0; i < N; ++i) given[i] = i < range.Size() ? first[i] : 0;
    EMBAG_UNROLL for (unsigned i = 0; i < N; ++i) {
      // With `&&`, nvcc would branch for each id.
      const bool counts = (i < range.Size()) & (((given[i] ^ Id(padding)) | no_padding) != 0);
      const bool in_table = given[i] < Id(height);
      rows[i] = counts & in_table ? given[i] : kSkippedRow;
      bad |= counts & !in_table;
    }
  }
};

// Reads a gradient's bag_ids, which name rows of its values. One outside them is skipped, not bad.
struct EntryIds {
  const int32_t* bag_ids;
  uint32_t height;

  template <int N>
  EMBAG_DEVICE void ReadRows(Range range, Pack<uint32_t, N>& rows, uint32_t&) const {
    EMBAG_UNROLL for (unsigned i = 0; i < N; ++i) {
      const uint32_t bag = i < range.Size() ? (bag_ids + range.begin)[i] : kSkippedRow;
      rows[i] = bag < height ? bag : kSkippedRow;
    }
  }
};

template <typename S, typename Ids>
struct Gather {
  using Sum = typename S::Sum;
  using Element = typename S::Element;

  Ids ids;
  Table table;
  const void* weights;  // or null for ones

  // Calls add(position, weight, values, row) for the ids of a range, in order, and returns whether
  // one was bad. For an id that is not valid, and for a few positions past the end, the row is
  // kSkippedRow, the weight is 1 and the values are zeros, so a sum needs no test for them.
  //
  // Only loads that are in flight together hide the wait for memory. So a round asks for kGroup
  // rows, their weights and the next round's ids before it uses any, and then waits once. ptxas is
  // free to move a load down to its use, so a test checks the machine code.
  template <int kGroup, typename Add>
  EMBAG_DEVICE bool ForRows(Range range, uint32_t column, Add add) const {
    Pack<uint32_t, kGroup> next;
    uint32_t bad = 0;
    ids.ReadRows(range, next, bad);
    _Pragma("unroll 1") while (range.Size() > 0) {
      const auto rows = next;
      const uint32_t at = range.begin;
      RowPack<Element, S::kLanes> values[kGroup];
      Sum factors[kGroup];
      EMBAG_UNROLL for (int i = 0; i < kGroup; ++i) {
        const bool valid = rows[i] != kSkippedRow;
        values[i] = ReadRow<Element, S::kLanes>(table, rows[i], column, valid);
        factors[i] = valid && weights ? (static_cast<const Sum*>(weights) + at)[i] : 1;
      }
      range.begin = Min(at + kGroup, range.end);
      if (range.Size() > 0) ids.ReadRows(range, next, bad);
      EMBAG_UNROLL for (int i = 0; i < kGroup; ++i) {
        add(at + i, factors[i], Decode<Sum>(values[i], table.type), rows[i]);
      }
    }
    return bad;
  }

  // Adds the range's weighted rows to `total`, and returns whether an id was bad.
  template <int kGroup, typename Total>
  EMBAG_DEVICE bool AddRows(Range range, uint32_t column, Total& total) const {
    return ForRows<kGroup>(range, column, [&](uint32_t, Sum weight, const Total& row, uint32_t) {
      EMBAG_UNROLL for (int lane = 0; lane < S::kLanes; ++lane) total[lane] += weight * row[lane];
    });
  }
};

}  // namespace embag::cuda
