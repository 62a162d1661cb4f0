// How much scratch an operation takes. It must follow from shapes alone, before there is a device:
//
//   kFixedScratchBytes + ids * bytes_per_id
//     + (ids / (kPiece - 1) + kMaxLevels) * partial_rows * the bytes of one row of sums
#pragma once

#include <cstdint>

namespace embag::cuda {

// The most terms that one thread adds up in a row. kernels/segments.cuh has the method.
inline constexpr int64_t kPiece = 64;
inline constexpr int64_t kMaxLevels = 5;  // kPiece to the power of one more is above kMaxIds.

// CUB names its needs only on a device. By the headers of its release 3.0, sorting and scanning
// each take under 10 KB and a quarter of a byte for each id. The rest is for alignment.
inline constexpr int64_t kFixedScratchBytes = 48 << 10;

struct ScratchNeed {
  int64_t bytes_per_id = 0;
  int64_t partial_rows = 0;
};

inline constexpr ScratchNeed kForNothing{};
inline constexpr ScratchNeed kForSums{0, 1};
inline constexpr ScratchNeed kForMaxima{0, 3};  // values, winners and a flag
inline constexpr ScratchNeed kForBagNumbers{4, 0};
inline constexpr ScratchNeed kForSorting{17, 0};    // keys and positions, twice, and CUB's share
inline constexpr ScratchNeed kForCounting{25, 0};   // and the runs' rows and offsets
inline constexpr ScratchNeed kForGradients{37, 1};  // and the entries' sources and weights

}  // namespace embag::cuda
