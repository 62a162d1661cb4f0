#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "ffi/cuda/ops/ops.h"
#include "ffi/cuda/ops/sort.cuh"

namespace embag::cuda {
namespace {

// Asks a CUB routine what it needs, and then queues it.
template <typename Routine>
void RunCub(Call call, const char* action, Routine routine) {
  size_t bytes = 0;
  Check(routine(nullptr, bytes), action);
  Check(routine(call.Take<char>(bytes), bytes), action);
}

// Sorts the keys on only the bits that num_rows needs. Returns a spare array of keys.size int32s.
int32_t* SortByRow(Keys& keys, Call& call) {
  cub::DoubleBuffer<uint32_t> rows(keys.rows, call.Take<uint32_t>(keys.size));
  cub::DoubleBuffer<int32_t> positions(keys.positions, call.Take<int32_t>(keys.size));
  const int bits = 64 - __builtin_clzll(keys.num_rows | 1), size = keys.size;
  RunCub(call, "sort", [&](void* storage, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(storage, bytes, rows, positions, size, 0, bits,
                                           call.stream());
  });
  keys.rows = rows.Current();
  keys.positions = positions.Current();
  return positions.Alternate();
}

EMBAG_DEVICE bool StartsRun(const Keys& keys, int64_t entry) {
  return keys.Kept(entry) && (entry == 0 || keys.rows[entry] != keys.rows[entry - 1]);
}

// Gives each sorted entry its run's number, from 1, and sets `kept` to the number not dropped.
void NumberRuns(const Keys keys, int32_t* numbers, int32_t* kept, Call& call) {
  ForEach(call, keys.size, [=] __device__(int64_t entry) {
    numbers[entry] = StartsRun(keys, entry);
    const bool is_last =
        keys.Kept(entry) ? entry + 1 == keys.size || !keys.Kept(entry + 1) : entry == 0;
    if (is_last) *kept = entry + keys.Kept(entry);
  });
  RunningSum(numbers, keys.size, call);
}

template <typename T>
EMBAG_DEVICE void Carry(const void* from, void* to, const Keys& keys, int64_t entry, T dropped) {
  if (!from) return;
  static_cast<T*>(to)[entry] =
      keys.Kept(entry) ? static_cast<const T*>(from)[keys.positions[entry]] : dropped;
}

void WriteRuns(const Keys keys, const int32_t* kept, const SortedGrad out, const Entries in,
               bool wide_weights, Call& call) {
  ForEach(call, std::max(keys.size, out.capacity + 1), [=] __device__(int64_t i) {
    const int32_t count = keys.size == 0 ? 0 : keys.run_numbers[keys.size - 1];
    if (i == 0) *out.count = count;
    if (count <= i && i < out.capacity) out.rows[i] = keys.num_rows;
    if (count <= i && i <= out.capacity) out.offsets[i] = keys.size == 0 ? 0 : *kept;
    if (i >= keys.size) return;
    if (StartsRun(keys, i)) {
      out.rows[keys.run_numbers[i] - 1] = keys.rows[i];
      out.offsets[keys.run_numbers[i] - 1] = i;
    }
    Carry<int32_t>(in.bag_ids, out.entries.bag_ids, keys, i, -1);
    Carry<int32_t>(in.position_in_bag, out.entries.position_in_bag, keys, i, 0);
    wide_weights ? Carry<double>(in.weights, out.entries.weights, keys, i, 0)
                 : Carry<float>(in.weights, out.entries.weights, keys, i, 0);
  });
}

}  // namespace

void RunningSum(int32_t* numbers, int64_t count, const Call& call) {
  RunCub(call, "scan", [&](void* storage, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(storage, bytes, numbers, numbers, static_cast<int>(count),
                                         call.stream());
  });
}

Keys KeysOfBags(const BagCSR& bags, const Segments& segments, Call& call) {
  const auto row_at = [bags, segments] __device__(int64_t position) {
    const int64_t id = position < segments.End() ? bags.Id(position) : -1;
    return bags.IsValid(id) ? id : -1;
  };
  return MakeKeys(bags.num_ids, bags.num_rows, row_at, call);
}

SortedGrad RoomForRuns(const Keys& keys, Call& call) {
  SortedGrad runs;
  runs.capacity = std::min(keys.size, keys.num_rows);
  runs.count = call.Take<int32_t>(1);
  runs.rows = call.Take<uint32_t>(runs.capacity);
  runs.offsets = call.Take<int32_t>(runs.capacity + 1);
  runs.entries.size = keys.size;
  return runs;
}

Keys SortIntoRuns(Keys keys, const SortedGrad& out, Call& call, const Entries& entries,
                  Float weight_type) {
  int32_t* kept = call.Take<int32_t>(1);
  if (keys.size > 0) {
    int32_t* numbers = SortByRow(keys, call);
    NumberRuns(keys, numbers, kept, call);
    keys.run_numbers = numbers;
  }
  WriteRuns(keys, kept, out, entries, weight_type == Float::kF64, call);
  return keys;
}

void SortEntries(const SortJob& job, Call& call) {
  const auto row_at = [given = job.keys] __device__(int64_t position) {
    return int64_t{given[position]} - 1;
  };
  const Keys keys = MakeKeys(job.entries.size, job.num_rows, row_at, call);
  SortIntoRuns(keys, job.out, call, job.entries, job.weight_type);
}

}  // namespace embag::cuda
