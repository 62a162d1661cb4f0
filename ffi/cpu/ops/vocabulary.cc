// Finds a vocabulary's keys, and gives rows to new ones. It follows the steps of the reference in
// jax_embag/_primitives/insert_keys.py, which also explains the constants. The two must leave the
// same bits in every array.
#include <algorithm>
#include <functional>
#include <random>
#include <vector>

#include "ffi/cpu/huge_pages.h"
#include "ffi/cpu/isa.h"
#include "ffi/cpu/key_index.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

constexpr uint32_t kCountMask = 0xffff;  // The other bits of a count's slot are its key's tag.
constexpr uint32_t kReserved = UINT32_MAX;
constexpr uint32_t kBlockRows = 16;
constexpr uint32_t kLeastWindow = 1024, kWindowPerVictim = 16, kWindowPerRowInUse = 3;
constexpr int64_t kPrefetchDistance = 16;

// A key of this call that has no row yet.
struct NewKey {
  uint64_t hash;
  uint32_t position;         // of its first appearance
  uint32_t count = 0;        // how often it has been seen
  int32_t row = -1;          // -1 until it is given a row
  uint32_t* slot = nullptr;  // reserved for it in the index
};
using NewKeys = std::vector<NewKey>;

// Returns a mask whose bit i says whether words[i] passes `test`, for 16 words, without a branch.
// `test` takes a vector of four words.
template <typename Test>
uint32_t Passing(const uint32_t* words, Test test) {
  typedef uint32_t Four __attribute__((vector_size(16), aligned(4)));
  Four bits{};
  for (int i = 0; i < 4; ++i) {
    bits |= Four(test(reinterpret_cast<const Four*>(words)[i])) & (Four{1, 2, 4, 8} << 4 * i);
  }
  return bits[0] | bits[1] | bits[2] | bits[3];
}
static_assert(kBucketSlots == 16 && kBlockRows == 16);

// The first slot of a bucket that holds this value, or null.
uint32_t* SlotWith(uint32_t* bucket, uint32_t value) {
  const uint32_t found = Passing(bucket, [&](auto slots) { return slots == value; });
  return found ? bucket + __builtin_ctz(found) : nullptr;
}

// Calls visit(i) for each i below `count`, having prefetched address(i) some steps earlier.
template <typename Address, typename Visit>
void VisitAhead(int64_t count, Address address, Visit visit) {
  for (int64_t i = -kPrefetchDistance; i < count; ++i) {
    if (i + kPrefetchDistance < count) __builtin_prefetch(address(i + kPrefetchDistance));
    if (i >= 0) visit(i);
  }
}

// Marks the rows that were found as used now, and returns how many distinct ones there are. Fills
// `missing` with the positions of the ids that have no row.
int64_t MarkFoundRows(const InsertJob& job, int64_t used, std::vector<uint32_t>& missing) {
  const int32_t* rows = job.find.rows;
  const uint32_t now = *job.clock;
  uint32_t* last_used = job.last_used;
  uint32_t spare = now;  // An id without a row writes its time here, which saves a branch.
  int64_t distinct = 0, count = 0;
  missing.resize(used + 1);
  VisitAhead(
      used, [&](int64_t i) { return last_used + std::max(rows[i], 0); },
      [&](int64_t i) {
        uint32_t* const times[] = {last_used + std::max(rows[i], 0), &spare};
        uint32_t& time = *times[rows[i] < 0];
        distinct += time != now;
        time = now;
        missing[count] = i;
        count += rows[i] < 0;
      });
  missing.resize(count);
  return distinct;
}

// Returns the missing ids' distinct keys, in order of first appearance. For now, each missing id's
// element of job.rows holds its key's index in that list.
NewKeys DistinctKeys(const FindJob& job, const std::vector<uint32_t>& missing) {
  // The salt changes no result. Without it, chosen keys could make this take quadratic time.
  static const uint64_t salt = std::random_device()();
  const uint64_t mask = UINT64_MAX >> __builtin_clzll(2 * missing.size());
  std::vector<int32_t> numbers(mask + 1, -1);
  NewKeys keys;
  keys.reserve(missing.size());
  for (const uint32_t position : missing) {
    const uint64_t hash = KeyIndex::Hash(job.raw[position]);
    uint64_t at = Mix(hash + salt) & mask;
    while (numbers[at] >= 0 && keys[numbers[at]].hash != hash) at = (at + 1) & mask;
    if (numbers[at] < 0) {
      numbers[at] = keys.size();
      keys.push_back({hash, position});
    }
    ++keys[numbers[at]].count;
    job.rows[position] = numbers[at];
  }
  return keys;
}

// Adds to each key's count its count from earlier calls, and then stores the total at the front of
// its bucket, which pushes the bucket's oldest count out.
void AddCounts(const Buckets& counts, NewKeys& keys) {
  const auto bucket_of = [&](int64_t i) { return counts.At(keys[i].hash); };
  const auto tag_of = [&](int64_t i) -> uint32_t { return (keys[i].hash >> 32) & ~kCountMask; };
  VisitAhead(keys.size(), bucket_of, [&](int64_t i) {
    uint32_t earlier = 0;
    for (int slot = kBucketSlots - 1; slot >= 0; --slot) {
      if (const uint32_t count = bucket_of(i)[slot] ^ tag_of(i); count <= kCountMask)
        earlier = count;
    }
    keys[i].count = std::min(keys[i].count + earlier, kCountMask);
  });
  VisitAhead(keys.size(), bucket_of, [&](int64_t i) {
    uint32_t* bucket = bucket_of(i);
    std::copy_backward(bucket, bucket + kBucketSlots - 1, bucket + kBucketSlots);
    bucket[0] = tag_of(i) | keys[i].count;
  });
}

// Returns the keys that have been seen often enough and have found room in the index.
std::vector<NewKey*> ReserveSlots(const KeyIndex& index, uint32_t min_count, NewKeys& keys) {
  std::vector<NewKey*> admitted;
  for (NewKey& key : keys) {
    if (key.count >= min_count) admitted.push_back(&key);
  }
  const auto homeless = [](const NewKey* key) { return !key->slot; };
  std::vector<NewKey*> waiting = admitted;
  for (const bool second : {false, true}) {
    const auto bucket_of = [&](int64_t i) { return index.Bucket(waiting[i]->hash, second); };
    VisitAhead(waiting.size(), bucket_of, [&](int64_t i) {
      if ((waiting[i]->slot = SlotWith(bucket_of(i), 0))) *waiting[i]->slot = kReserved;
    });
    waiting.erase(std::remove_if(waiting.begin(), waiting.end(), std::not_fn(homeless)),
                  waiting.end());
  }
  admitted.erase(std::remove_if(admitted.begin(), admitted.end(), homeless), admitted.end());
  return admitted;
}

std::vector<uint32_t> TakeFreeRows(const InsertJob& job, size_t wanted) {
  std::vector<uint32_t> rows;
  uint32_t& left = *job.num_free;
  for (left = std::min(left, job.find.num_rows); left > 0 && rows.size() < wanted; --left) {
    const uint32_t row = std::min<uint32_t>(job.free_rows[left - 1], job.find.num_rows - 1);
    job.last_used[row] = *job.clock;
    rows.push_back(row);
  }
  return rows;
}

// Returns up to `wanted` rows to evict. It looks at a window of blocks of rows from all over the
// table, starting at the hand, and takes the rows unused for longest, in the window's order.
// `in_use` is the number of rows that this call uses, which cannot be evicted.
std::vector<uint32_t> ChooseVictims(const InsertJob& job, int64_t wanted, int64_t in_use) {
  const uint32_t num_rows = job.find.num_rows, now = *job.clock, hand = *job.hand;
  const uint32_t blocks = 1u << (31 - __builtin_clz(2 * ((num_rows - 1) / kBlockRows) + 1));
  const uint32_t stride = (uint64_t{blocks} * 0x9e3779b9 >> 32) | 1;
  const int64_t size = kLeastWindow + kWindowPerVictim * wanted + kWindowPerRowInUse * in_use;
  const uint32_t window = std::min<int64_t>(size / kBlockRows, blocks);
  const auto first_row = [&](uint32_t i) {
    return std::min(((hand + i) * stride & (blocks - 1)) * kBlockRows, num_rows);
  };
  *job.hand += window;

  std::vector<uint32_t> ages(int64_t{window} * kBlockRows);
  VisitAhead(
      window, [&](int64_t i) { return job.last_used + first_row(i); },
      [&](int64_t i) {
        const uint32_t first = first_row(i), count = std::min(kBlockRows, num_rows - first);
        const uint32_t* __restrict times = job.last_used + first;
        uint32_t* __restrict block_ages = &ages[i * kBlockRows];
        for (size_t k = 0; k < count; ++k) block_ages[k] = now - times[k];
      });
  // Finds, bit by bit, the greatest age that `wanted` rows have reached. This cutoff is at least 1,
  // which spares this call's rows. `older` counts the ages above it, and so stays below `wanted`.
  uint32_t cutoff = 0, all_bits = 1;
  int64_t older = 0;
  for (const uint32_t age : ages) all_bits |= age;
  for (uint32_t bit = 1u << (31 - __builtin_clz(all_bits)); bit > 0; bit /= 2) {
    uint32_t reached = 0;
    for (const uint32_t age : ages) reached += age >= (cutoff | bit);
    if (reached >= wanted || (cutoff | bit) == 1) {
      cutoff |= bit;
    } else {
      older = reached;
    }
  }
  std::vector<uint32_t> victims(wanted + 1);
  int64_t count = 0, ties = wanted - older;
  for (int64_t i = 0; i < window; ++i) {
    const uint32_t* block_ages = &ages[i * kBlockRows];
    uint32_t old = Passing(block_ages, [&](auto four) { return four >= cutoff; });
    for (; old != 0; old &= old - 1) {
      const int k = __builtin_ctz(old);
      victims[count] = first_row(i) + k;
      ties -= block_ages[k] == cutoff;
      count += (block_ages[k] > cutoff) | (ties >= 0);
    }
  }
  victims.resize(count);
  return victims;
}

void Evict(const FindJob& job, const std::vector<uint32_t>& victims) {
  const KeyIndex index(job);
  std::vector<uint64_t> hashes(victims.size());
  VisitAhead(
      victims.size(), [&](int64_t i) { return job.keys + victims[i]; },
      [&](int64_t i) { hashes[i] = KeyIndex::Hash(job.keys[victims[i]]); });
  VisitAhead(
      victims.size(), [&](int64_t i) { return index.Bucket(hashes[i], false); },
      [&](int64_t i) {
        const uint32_t entry = index.Entry(hashes[i], victims[i]);
        uint32_t* slot = SlotWith(index.Bucket(hashes[i], false), entry);
        if (!slot) slot = SlotWith(index.Bucket(hashes[i], true), entry);
        if (slot) *slot = 0;
      });
}

void GiveRows(const InsertJob& job, NewKeys& keys, int64_t rows_found) {
  const KeyIndex index(job.find);
  const std::vector<NewKey*> admitted = ReserveSlots(index, job.min_count, keys);
  std::vector<uint32_t> rows = TakeFreeRows(job, admitted.size());
  if (job.evicts && rows.size() < admitted.size()) {
    const auto victims =
        ChooseVictims(job, admitted.size() - rows.size(), rows_found + rows.size());
    Evict(job.find, victims);
    rows.insert(rows.end(), victims.begin(), victims.end());
  }
  for (size_t i = rows.size(); i < admitted.size(); ++i) *admitted[i]->slot = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    NewKey& key = *admitted[i];
    key.row = job.new_rows[key.position] = rows[i];
    *key.slot = index.Entry(key.hash, key.row);
    job.find.keys[key.row] = job.find.raw[key.position];
    job.last_used[key.row] = *job.clock;
  }
}

void Find(const FindJob& job, Threads& threads) {
  FindKernel* kernel = ActiveKernels().find;
  ParallelRanges(threads, job.num_ids * 4 * kOverheadBytes, job.num_ids,
                 [&](int64_t begin, int64_t end) { kernel(job, begin, end); });
}

// A vocabulary's arrays are read at random, so they gain from huge pages as a table does.
TableVisit VisitOf(void* data, int64_t words) { return TableVisit({data, Float::kF32, words, 1}); }
TableVisit VisitOf(const Buckets& buckets) {
  return VisitOf(buckets.slots, (int64_t{buckets.mask} + 1) * kBucketSlots);
}

}  // namespace

void FindKeys(const FindJob& job, Threads& threads) {
  const TableVisit visits[] = {VisitOf(job.index), VisitOf(job.keys, int64_t{2} * job.num_rows)};
  Find(job, threads);
}

void InsertKeys(const InsertJob& job, Threads& threads) {
  FindJob find = job.find;
  const TableVisit visits[] = {VisitOf(find.index), VisitOf(find.keys, int64_t{2} * find.num_rows),
                               VisitOf(job.last_used, find.num_rows), VisitOf(job.counts)};
  const int64_t used = find.num_ids = std::clamp<int64_t>(*job.used, 0, job.find.num_ids);
  Find(find, threads);
  std::fill(find.rows + used, find.rows + job.find.num_ids, -1);
  std::fill_n(job.new_rows, job.find.num_ids, -1);
  ++*job.clock;

  std::vector<uint32_t> missing;
  const int64_t rows_found = MarkFoundRows(job, used, missing);
  if (missing.empty()) return;
  NewKeys keys = DistinctKeys(find, missing);
  if (job.min_count > 1) AddCounts(job.counts, keys);
  GiveRows(job, keys, rows_found);
  for (const uint32_t position : missing) find.rows[position] = keys[find.rows[position]].row;
}

}  // namespace embag
