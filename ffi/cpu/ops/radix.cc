#include "ffi/cpu/ops/radix.h"

#include <algorithm>
#include <utility>

namespace embag {

// 2048 counters and as many lines being written stay in the first two cache levels.
constexpr int kMaxDigitBits = 11;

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

}  // namespace embag
