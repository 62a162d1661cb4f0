#include "ffi/cpu/ops/radix.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace embag {
namespace {

// 4096 counters and as many lines being written stay in the first two cache levels.
constexpr int kMaxDigitBits = 12;
// At a few nanoseconds a key, a share then outlasts the waking of a thread.
constexpr int64_t kMinKeysPerShare = 1 << 14;

}  // namespace

void SortByRow(uint64_t*& keys, uint64_t*& spare, int64_t count, int64_t num_rows,
               Threads& threads) {
  if (count < 2 || num_rows < 2) return;
  const int bits = 64 - __builtin_clzll(num_rows - 1);
  const int passes = (bits + kMaxDigitBits - 1) / kMaxDigitBits;
  const int digit_bits = (bits + passes - 1) / passes;
  const uint32_t digits = 1u << digit_bits;
  // A stable sort has one result, however many shares there are.
  const int64_t shares = std::max<int64_t>(std::min(count / kMinKeysPerShare, threads.Count()), 1);
  std::vector<uint32_t> places(shares * digits);

  for (int shift = 32; shift < 32 + bits; shift += digit_bits) {
    const auto for_keys = [&](auto visit) {
      ParallelFor(threads, count * kBytesPerStep, shares, [&](int64_t share) {
        const uint64_t *key = keys + count * share / shares,
                       *end = keys + count * (share + 1) / shares;
        uint32_t* own = &places[share * digits];
        const uint32_t mask = digits - 1, by = shift;
        for (; key != end; ++key) visit(*key, own[*key >> by & mask]++);
      });
    };
    std::fill(places.begin(), places.end(), 0);
    for_keys([](uint64_t, uint32_t) {});
    for (uint32_t digit = 0, start = 0; digit < digits; ++digit) {
      for (int64_t share = 0; share < shares; ++share) {
        start += std::exchange(places[share * digits + digit], start);
      }
    }
    for_keys([to = spare](uint64_t key, uint32_t place) { to[place] = key; });
    std::swap(keys, spare);
  }
}

}  // namespace embag
