// Looks raw ids up in a vocabulary.
#include "ffi/cpu/kernels/kernels.h"
#include "ffi/cpu/key_index.h"
#include "ffi/cpu/simd/vector.h"

namespace embag::EMBAG_ISA {
namespace {

// A lookup waits for memory twice: for the key's first bucket, and then for the stored key or the
// second bucket. This many keys go through each stage together, so that their waits overlap. No
// stage branches on whether a key is known, because that branch could not be predicted.
constexpr int kBlock = 64;

// Returns the lowest row among the bucket's slots with this tag, or else num_rows or more.
EMBAG_INLINE uint32_t Guess(const uint32_t* bucket, uint32_t tag) {
  constexpr int N = kFullLanes<float>;
  constexpr auto kLess = [](auto a, auto b) EMBAG_INLINE_LAMBDA { return a < b ? a : b; };
  const auto rows = [&](int i) { return (LoadBytes<Vec<uint32_t, N>>(bucket + i) ^ tag) - 1; };
  auto least = rows(0);
  EMBAG_UNROLL for (int i = N; i < kBucketSlots; i += N) least = kLess(least, rows(i));
  return FoldLanes<uint32_t, N>(least, kLess);
}

EMBAG_INLINE void FindBlock(const FindJob& job, const KeyIndex& index, int64_t first, int count) {
  const Key* raw = job.raw + first;
  int32_t* rows = job.rows + first;
  uint64_t hashes[kBlock];
  uint32_t guesses[kBlock];
  uint8_t with_guess[kBlock], without_guess[kBlock];
  int num_guesses = 0;
  for (int i = 0; i < count; ++i) {
    hashes[i] = KeyIndex::Hash(raw[i]);
    __builtin_prefetch(index.Bucket(hashes[i], false));
  }
  for (int i = 0; i < count; ++i) {
    const uint32_t guess = guesses[i] = Guess(index.Bucket(hashes[i], false), index.Tag(hashes[i]));
    __builtin_prefetch(job.keys + (guess < job.num_rows ? guess : job.num_rows));
    with_guess[num_guesses] = without_guess[i - num_guesses] = i;
    num_guesses += guess < job.num_rows;
  }
  for (int k = 0; k < count - num_guesses; ++k) {
    __builtin_prefetch(index.Bucket(hashes[without_guess[k]], true));
  }
  for (int k = 0; k < num_guesses; ++k) {
    const int i = with_guess[k];
    rows[i] = index.Holds(guesses[i], raw[i]) ? guesses[i] : index.Find(raw[i], hashes[i]);
  }
  for (int k = 0; k < count - num_guesses; ++k) {
    const int i = without_guess[k];
    const uint32_t guess = Guess(index.Bucket(hashes[i], true), index.Tag(hashes[i]));
    rows[i] = guess < job.num_rows ? index.Find(raw[i], hashes[i]) : -1;
  }
}

}  // namespace

void FindRows(const FindJob& given_job, int64_t begin, int64_t end) {
  const FindJob job = given_job;
  const KeyIndex index(job);
  for (; begin < end; begin += kBlock) {
    FindBlock(job, index, begin, end - begin < kBlock ? end - begin : kBlock);
  }
}

}  // namespace embag::EMBAG_ISA
