// A vocabulary's hash table from keys to rows. jax_embag/_primitives/key_index.py describes it.
#pragma once

#include <cstdint>

#include "ffi/common/vocabulary_job.h"

namespace embag {

// The output function of SplitMix64. It is a bijection, so equal hashes mean equal keys.
EMBAG_INLINE uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

class KeyIndex {
 public:
  EMBAG_INLINE explicit KeyIndex(const FindJob& job)
      : keys_(job.keys),
        num_rows_(job.num_rows),
        buckets_(job.index),
        tag_mask_(~0u << (32 - __builtin_clz(job.num_rows))) {}

  EMBAG_INLINE static uint64_t Hash(Key key) { return Mix(key.Value()); }

  // A key lies in one of two buckets, and nearly always in the first.
  EMBAG_INLINE uint32_t* Bucket(uint64_t hash, bool second) const {
    return buckets_.At(second ? hash ^ ((hash >> 32) | 1) : hash);
  }

  // What a slot holds: a tag from the key's hash in the high bits, and the row plus one below.
  EMBAG_INLINE uint32_t Entry(uint64_t hash, uint32_t row) const { return Tag(hash) | (row + 1); }

  // Returns the key's row, or -1.
  EMBAG_INLINE int32_t Find(Key key, uint64_t hash) const {
    for (int second = 0; second < 2; ++second) {
      const uint32_t* bucket = Bucket(hash, second);
      for (int i = 0; i < kBucketSlots; ++i) {
        if (const uint32_t row = RowIn(bucket[i], hash); Holds(row, key)) return row;
      }
    }
    return -1;
  }

  EMBAG_INLINE bool Holds(uint32_t row, Key key) const {
    return row < num_rows_ && keys_[row].Value() == key.Value();
  }

  EMBAG_INLINE uint32_t Tag(uint64_t hash) const { return (hash >> 32) & tag_mask_; }

 private:
  // Returns the row that a slot holds, or num_rows_ or more if it is empty or has another tag.
  EMBAG_INLINE uint32_t RowIn(uint32_t slot, uint64_t hash) const { return (slot ^ Tag(hash)) - 1; }

  const Key* keys_;
  uint32_t num_rows_;
  Buckets buckets_;
  uint32_t tag_mask_;
};

}  // namespace embag
