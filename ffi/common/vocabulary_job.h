// The jobs on a vocabulary. jax_embag/_primitives/key_index.py and insert_keys.py describe its
// arrays. Checkpoints hold those arrays, so their layout must not change.
#pragma once

#include <cstdint>

#include "ffi/common/types.h"

namespace embag {

inline constexpr int64_t kBucketSlots = 16;
inline constexpr int64_t kMaxVocabularyRows = 1 << 30;

struct Key {
  uint32_t low;
  uint32_t high;

  EMBAG_INLINE uint64_t Value() const { return uint64_t{high} << 32 | low; }
};

// A hash table's buckets, each of kBucketSlots slots. The number of buckets is a power of two.
struct Buckets {
  uint32_t* slots = nullptr;
  uint32_t mask = 0;  // the number of buckets, less one

  EMBAG_INLINE uint32_t* At(uint32_t bits) const {
    return slots + int64_t{bits & mask} * kBucketSlots;
  }
};

// rows[i] = the row of the key raw[i], or -1. A row read from the index is checked before its use.
struct FindJob {
  Key* keys = nullptr;  // the key of each row
  uint32_t num_rows = 0;
  Buckets index;
  const Key* raw = nullptr;
  int64_t num_ids = 0;
  int32_t* rows = nullptr;
};

// Gives rows to the new keys among the first `used` of find.raw, in place, and then fills find.rows
// as a FindJob does.
struct InsertJob {
  FindJob find;
  const int32_t* used = nullptr;
  uint32_t* last_used = nullptr;  // the clock of the last call that named each row
  int32_t* free_rows = nullptr;   // a stack of num_free rows
  Buckets counts;                 // how often keys without a row have been seen
  uint32_t* clock = nullptr;      // the number of calls so far
  uint32_t* hand = nullptr;       // where the next search for rows to evict starts
  uint32_t* num_free = nullptr;
  int32_t* new_rows = nullptr;  // the row given out at a new key's first position; -1 elsewhere
  uint32_t min_count = 1;
  bool evicts = false;
};

// The positions [start, stop) of a batch. A kernel clamps them to the batch before it uses them.
struct Span {
  int32_t start;
  int32_t stop;
};

// A FindJob for the ids within the spans. The other elements of find.rows stay as they are, and so
// do those whose key has no row. The ids are in equal parts, and each part has `num_spans` spans.
struct FindInSpansJob {
  FindJob find;
  const Span* spans = nullptr;
  int64_t num_parts = 0;
  int64_t num_spans = 0;
};

// An InsertJob for the ids within the spans, in the spans' order. It has no `used`, `rows` or
// `new_rows`. Instead, it adds `first_row` to each row that it gives out, and appends it to a list.
struct InsertSpansJob {
  InsertJob insert;
  const Span* spans = nullptr;
  int64_t num_spans = 0;
  int32_t first_row = 0;
  int32_t* list = nullptr;
  int64_t capacity = 0;       // of the list
  int32_t* length = nullptr;  // of the list
};

}  // namespace embag
