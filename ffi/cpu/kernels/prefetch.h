// Fetches the rows of later ids into the cache, across bag borders.
#pragma once

#include <cstdint>

#include "ffi/cpu/simd/vector.h"

namespace embag::EMBAG_ISA {

template <typename Id>
class Prefetcher {
 public:
  // Serves a loop over positions [begin, end) that reads `bytes` bytes of each row at a time.
  EMBAG_INLINE Prefetcher(const void* ids, const DenseView& table, int64_t begin, int64_t end,
                          int64_t bytes)
      : ids_(static_cast<const Id*>(ids)),
        table_(reinterpret_cast<uintptr_t>(table.data)),
        row_bytes_(table.stride * SizeOf(table.type)),
        bytes_(bytes),
        distance_(Distance(bytes)),
        stop_(table.Bytes() <= kCachedBytes ? INT64_MIN : end - distance_),
        straddles_(Straddles(table_, row_bytes_, bytes)) {
    for (int64_t position = begin - distance_; position < begin && position < stop_; ++position) {
      Fetch(position, 0);
    }
  }

  // Prefetches bytes from `first_byte` on, in the row of the id at position + distance_. That id is
  // not checked, because a prefetch of any address is harmless. kBytes, if given, is a compile-time
  // upper bound on `bytes`, which lets the loop unroll.
  template <int64_t kBytes = 0>
  EMBAG_INLINE void Fetch(int64_t position, int64_t first_byte) const {
    if (position < stop_) FetchBeforeStop<kBytes>(position, first_byte);
  }

  // The first position at which Fetch does nothing.
  EMBAG_INLINE int64_t Stop() const { return stop_; }

  // Fetch for a position that is known to be below Stop(). kAndEnd also prefetches the row's last
  // line, where a quantized row has its scale. It replaces the prefetch of a straddled line, since
  // that line is either the row's last or the first of the next pass.
  template <int64_t kBytes, bool kAndEnd = false>
  EMBAG_INLINE void FetchBeforeStop(int64_t position, int64_t first_byte) const {
    const auto id = static_cast<uintptr_t>(ids_[position + distance_]);
    const uintptr_t start = table_ + id * row_bytes_ + first_byte;
    if constexpr (kBytes > 0) {
      EMBAG_UNROLL for (int64_t byte = 0; byte < kBytes; byte += kLineBytes) Line(start + byte);
    } else {
      for (int64_t byte = 0; byte < bytes_; byte += kLineBytes) Line(start + byte);
    }
    if constexpr (kAndEnd) {
      Line(start - first_byte + row_bytes_ - 1);
    } else if (straddles_) {
      Line(start + bytes_ - 1);
    }
  }

 private:
  // The constants for AVX-512 were chosen on Zen 5, and the others on Zen 3.
  static constexpr bool kDeep = kVectorBytes == 64;
  // Tables up to this size are not prefetched. On Zen 5, prefetching from a table that fits the
  // second-level cache cost 10%. The size for Zen 3 is half of that cache, and is not tuned.
  static constexpr int64_t kCachedBytes = kDeep ? 1 << 20 : 1 << 18;

  // How many rows to prefetch ahead, from 2 to 64. More gains nothing, and slows Zen 3. Zen 5 does
  // best with 32 rows of 256 to 512 bytes, and with a few of the longer ones.
  EMBAG_INLINE static int64_t Distance(int64_t bytes) {
    if (kDeep && 256 <= bytes && bytes <= 512) return 32;
    const int64_t rows = (kDeep && bytes > 512 ? 4096 : 8192) / (bytes > 0 ? bytes : 1);
    return rows < 2 ? 2 : rows > 64 ? 64 : rows;
  }

  // Whether a read of `bytes` can be so misaligned that it touches one more cache line.
  EMBAG_INLINE static bool Straddles(uintptr_t table, uintptr_t row_bytes, int64_t bytes) {
    const uintptr_t starts = table | row_bytes | kLineBytes, alignment = starts & -starts;
    return static_cast<uintptr_t>((bytes - 1) % kLineBytes) >= alignment;
  }

  EMBAG_INLINE static void Line(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address));
  }

  const Id* ids_;
  uintptr_t table_;
  uintptr_t row_bytes_;
  int64_t bytes_;
  int64_t distance_;
  int64_t stop_;
  bool straddles_;
};

}  // namespace embag::EMBAG_ISA
