// A list of terms that is divided into segments: ids into bags, or sorted entries into runs.
#pragma once

#include "ffi/cuda/kernels/launch.cuh"

namespace embag::cuda {

struct Range {
  uint32_t begin;
  uint32_t end;  // never before `begin`

  EMBAG_DEVICE uint32_t Size() const { return end - begin; }
  // Cuts the range into parts of `size` terms, and returns one. A part past the end is empty.
  EMBAG_DEVICE Range Part(uint32_t part, uint32_t size) const {
    const uint32_t first = Min(begin + part * size, end);
    return {first, Min(first + size, end)};
  }
};

// Even with corrupt offsets, every range lies within the terms. There are at most kMaxIds terms and
// segments, so 32 bits hold any position, and the kernels need no 64-bit arithmetic for them.
struct Segments {
  uint32_t count;
  uint32_t terms;
  const int32_t* offsets;  // count + 1; null when each segment holds `length` terms
  uint32_t length;
  const int32_t* fault = nullptr;  // a flag for bad offsets; if it is set, every segment is empty

  Segments(int64_t num_segments, int64_t num_terms, const int32_t* starts, int64_t each = 0)
      : count(num_segments), terms(num_terms), offsets(starts), length(each) {}

  EMBAG_DEVICE bool Faulty() const { return fault && *fault; }
  EMBAG_DEVICE uint32_t Start(uint32_t segment) const {
    return offsets ? Min<uint32_t>(offsets[segment], terms) : segment * length;
  }
  EMBAG_DEVICE uint32_t End() const { return Faulty() ? 0 : Start(count); }
  EMBAG_DEVICE Range Of(uint32_t segment) const {
    const uint32_t begin = Start(segment), end = Start(segment + 1);
    return {Faulty() ? end : Min(begin, end), end};
  }
  // The segment that holds a position, or `count` if none does. A later position never gives an
  // earlier segment, even if the offsets are out of order.
  EMBAG_DEVICE uint32_t At(uint32_t position) const {
    if (position >= End()) return count;
    if (!offsets) return position / length;
    return FirstOf(count, [&](uint32_t segment) { return Start(segment + 1) > position; });
  }
};

}  // namespace embag::cuda
