// Fetches the rows of later ids into the cache, across bag borders.
#pragma once

#include <cstdint>

#include "ffi/common/types.h"

namespace embag::EMBAG_ISA {

inline constexpr int64_t kLineBytes = 64;

template <typename Id>
class Prefetcher {
 public:
  EMBAG_INLINE Prefetcher(const Bags& bags, const Matrix& table)
      : ids_(static_cast<const Id*>(bags.ids)),
        table_(reinterpret_cast<uintptr_t>(table.data)),
        row_bytes_(table.RowBytes()),
        distance_(Distance(table.RowBytes())),
        stop_(table.Bytes() <= kCachedBytes ? 0 : bags.End() - distance_),
        straddles_((table_ | row_bytes_) % kLineBytes != 0) {}

  // Asks for `bytes` bytes, from `first_byte` on, of the row some way past `position`.
  // The id is not checked: a prefetch of any address is harmless.
  EMBAG_INLINE void Fetch(int64_t position, int64_t first_byte, int64_t bytes) const {
    if (position >= stop_) return;
    const auto id = static_cast<uintptr_t>(ids_[position + distance_]);
    const uintptr_t start = table_ + id * row_bytes_ + first_byte;
    _Pragma("GCC unroll 16") for (int64_t byte = 0; byte < bytes; byte += kLineBytes) {
      Line(start + byte);
    }
    if (straddles_)
      Line(start + (static_cast<uintptr_t>(bytes) < row_bytes_ ? bytes : row_bytes_) - 1);
  }

 private:
  static constexpr int64_t kCachedBytes = 1 << 20;

  EMBAG_INLINE static int64_t Distance(int64_t row_bytes) {
    const int64_t rows = 8192 / row_bytes;
    return rows < 4 ? 4 : rows > 32 ? 32 : rows;
  }

  EMBAG_INLINE static void Line(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address));
  }

  const Id* ids_;
  uintptr_t table_;
  uintptr_t row_bytes_;
  int64_t distance_;
  int64_t stop_;
  bool straddles_;
};

}  // namespace embag::EMBAG_ISA
