// How much scratch each operation takes. Python computes it from shapes alone, without a device:
//
//   fixed_bytes + ids * bytes_per_id
//     + (ids / kPiece + 1) * (kBytesPerSlot + partial_rows * the bytes of one row of sums)
//
// The last term is left out if the shapes show that no bag or run is longer than kPiece.
#pragma once

#include <cstdint>

namespace embag::cuda {

// The most terms of a bag or run that one thread reduces. See kernels/long_segments.cuh.
inline constexpr uint32_t kPiece = 64;
inline constexpr int64_t kBytesPerSlot = 4;  // for Slots::holders

inline constexpr int64_t kFixedForFlag = 1 << 10;  // the bad-offsets flag, and alignment

struct ScratchNeed {
  int64_t fixed_bytes = kFixedForFlag;
  int64_t bytes_per_id = 0;
  int64_t partial_rows = 0;
};

// CUB reports its needs only on a device. According to the headers of its release 3.0, sorting and
// scanning each take under 10 KB and a quarter of a byte for each id. The rest is a margin.
inline constexpr int64_t kFixedForCub = 32 << 10;

inline constexpr ScratchNeed kForNothing{};
inline constexpr ScratchNeed kForSums{kFixedForFlag, 0, 1};
inline constexpr ScratchNeed kForMaxima{kFixedForFlag, 0, 3};  // values, argmax and a flag
inline constexpr ScratchNeed kForBagIds{kFixedForFlag, 4, 0};
inline constexpr ScratchNeed kForJoining{kFixedForCub, 5, 0};     // a flag for each feature
inline constexpr ScratchNeed kForSorting{kFixedForCub, 17, 0};    // keys and positions, twice
inline constexpr ScratchNeed kForCounting{kFixedForCub, 25, 0};   // sorting, and the runs' arrays
inline constexpr ScratchNeed kForGradients{kFixedForCub, 37, 1};  // counting, and the entries

}  // namespace embag::cuda
