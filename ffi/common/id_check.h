// The rules for a lookup's ids and offsets, and the report of a value that breaks them.
#pragma once

#include <vector>

#include "ffi/common/types.h"

namespace embag {

inline constexpr int kMaxIdAxes = 6;

// An id or an offset that does not lie in [low, high].
struct Fault {
  enum Kind : int32_t { kNone, kId, kOffset };

  Kind kind = kNone;
  int32_t rank = 0;
  int64_t position[kMaxIdAxes] = {};
  int64_t value = 0;
  int64_t low = 0;
  int64_t high = 0;
};

// One lookup's ids, in one or more tables. With offsets, the ids are [..., N] and the offsets [...,
// B + 1], and each table takes an equal share of the B bags, in order. Each index of the leading
// axes is a separate batch, called a part. Without offsets, the id at flat position i belongs to
// table i % num_tables. With no tables, only the offsets are checked.
struct IdCheck {
  const void* ids = nullptr;
  const int32_t* offsets = nullptr;
  const void* heights = nullptr;   // of the ids' type, one for each table
  const int32_t* shard = nullptr;  // this shard's number along the first axis, or null
  bool wide_ids = false;
  int8_t rank = 0;
  uint32_t shape[kMaxIdAxes] = {};  // of the ids
  uint32_t num_ids = 0;
  uint32_t num_offsets = 0;
  uint32_t num_bags = 0;  // B
  uint32_t num_tables = 0;

  EMBAG_INLINE uint32_t IdsInPart() const { return shape[rank - 1]; }
  EMBAG_INLINE int64_t Height(uint32_t table) const { return Read(heights, table); }

  // Calls found(fault) if the offset at this flat position is bad.
  template <typename Found>
  EMBAG_INLINE void CheckOffset(uint32_t i, Found found) const {
    const int64_t high = i % (num_bags + 1) == 0 ? 0 : IdsInPart();
    // An offset must reach the previous one, unless that is itself outside [0, high].
    const int64_t low =
        high > 0 && offsets[i - 1] >= 0 && offsets[i - 1] <= high ? offsets[i - 1] : 0;
    if (offsets[i] < low || offsets[i] > high) {
      found(Describe(Fault::kOffset, i, offsets[i], low, high));
    }
  }

  // Calls found(fault) if the id at this flat position is bad. It is safe even with bad offsets.
  template <typename Found>
  EMBAG_INLINE void CheckId(uint32_t i, Found found) const {
    if (num_tables == 0) return;
    uint32_t table = i % num_tables;
    if (offsets) {
      const int32_t* part = offsets + i / IdsInPart() * (num_bags + 1);
      const int64_t position = i % IdsInPart(), share = num_bags / num_tables;
      table = FirstOf(num_tables, [&](int64_t t) { return part[(t + 1) * share] > position; });
      if (table == num_tables) return;  // It lies past the closing offset.
    }
    const int64_t id = Read(ids, i);
    if (id < 0 || id >= Height(table)) found(Describe(Fault::kId, i, id, 0, Height(table) - 1));
  }

 private:
  EMBAG_INLINE int64_t Read(const void* array, uint32_t i) const {
    return wide_ids ? static_cast<const int64_t*>(array)[i] : static_cast<const int32_t*>(array)[i];
  }

  EMBAG_INLINE Fault Describe(Fault::Kind kind, uint32_t i, int64_t value, int64_t low,
                              int64_t high) const {
    Fault fault{kind, rank, {}, value, low, high};
    for (int axis = kMaxIdAxes - 1; axis >= 0; --axis) {
      if (axis >= rank) continue;
      const uint32_t size = kind == Fault::kOffset && axis == rank - 1 ? num_bags + 1 : shape[axis];
      fault.position[axis] = i % size;
      i /= size;
    }
    if (shard) fault.position[0] += int64_t{*shard} * shape[0];
    return fault;
  }
};

struct CheckJob {
  std::vector<IdCheck> checks;
  bool for_gradient = false;  // picks the message: true for sparse_grad, false for a write of rows
  int32_t* is_bad = nullptr;  // gets 0 or 1
};

// Prints a fault on stderr. In any one second it prints a few lines at most, and no line twice.
void Report(const Fault& fault, bool for_gradient);

}  // namespace embag
