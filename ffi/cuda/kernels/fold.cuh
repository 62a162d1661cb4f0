// Reduces a row to one number, on a team of threads that ForEach launched. Every thread of the team
// must make the same calls, and gets the same result.
#pragma once

#include "ffi/cuda/kernels/launch.cuh"

namespace embag::cuda {

// Returns the size of the team for a row. Each thread gets at least two packs, because doubling the
// team costs another shuffle.
inline int TeamFor(int64_t packs) {
  int team = 1;
  while (team < kWarpThreads && 4 * team <= packs) team *= 2;
  return team;
}

EMBAG_DEVICE bool LeadsTeam() { return threadIdx.x == 0; }

// Combines the `total`s of the team's threads. `fold` must be commutative.
template <typename T, typename Fold>
EMBAG_DEVICE T FoldTeam(T total, Fold fold) {
  // The mask names only the team, because the warp's other threads may have exited or branched.
  const unsigned first = threadIdx.y * blockDim.x % kWarpThreads;
  const unsigned mask = ~0u >> (kWarpThreads - blockDim.x) << first;
  for (int distance = blockDim.x / 2; distance > 0; distance /= 2) {
    total = fold(total, __shfl_xor_sync(mask, total, distance));
  }
  return total;
}

struct Plus {
  template <typename T>
  EMBAG_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  template <typename T>
  EMBAG_DEVICE T operator()(T a, T b) const {
    return a > b || a != a ? a : b;
  }
};

// Combines term(element) over a row with `fold`. read(pack) gives a pack. fold(x, 0) must be x.
template <typename Reader, typename Term, typename Fold>
EMBAG_DEVICE auto FoldElements(uint32_t packs, Reader read, Term term, Fold fold) {
  decltype(term(0)) total = 0;
  for (uint32_t pack = threadIdx.x; pack < packs; pack += blockDim.x) {
    const auto values = read(pack);
    EMBAG_UNROLL for (unsigned lane = 0; lane < sizeof values / sizeof values[0]; ++lane) {
      total = fold(total, term(values[lane]));
    }
  }
  return FoldTeam(total, fold);
}

// The three functions below return a row's norm times `factor`, which they apply before the norm
// can overflow. This one divides by the largest element, so the powers neither overflow nor vanish.
template <typename Sum, typename Reader, typename Power, typename Root>
EMBAG_DEVICE Sum ScaledNorm(int64_t packs, Reader read, Sum factor, Power power, Root root) {
  const Sum largest = FoldElements(packs, read, [](Sum x) { return std::abs(x); }, Larger{});
  if (largest == 0 || !std::isfinite(largest)) return largest;
  return largest * factor *
         root(
             FoldElements(packs, read, [&](Sum x) { return power(std::abs(x), largest); }, Plus{}));
}

template <typename Sum, typename Reader>
EMBAG_DEVICE Sum EuclideanNorm(int64_t packs, Reader read, Sum factor = 1) {
  const Sum squares = FoldElements(packs, read, [](Sum x) { return x * x; }, Plus{});
  if (Sum{0x1p-80} < squares && squares < Sum{0x1p120}) return std::sqrt(squares) * factor;
  return ScaledNorm<Sum>(
      packs, read, factor, [](Sum x, Sum largest) { return x / largest * (x / largest); },
      [](Sum powers) { return std::sqrt(powers); });
}

template <typename Sum, typename Reader>
EMBAG_DEVICE Sum Norm(int64_t packs, Reader read, double p, Sum factor) {
  const auto magnitude = [factor](Sum x) { return std::abs(x) * factor; };
  if (p == 1) return FoldElements(packs, read, magnitude, Plus{});
  if (std::isinf(p)) return FoldElements(packs, read, magnitude, Larger{});
  return ScaledNorm<Sum>(
      packs, read, factor, [p](double x, double largest) { return std::pow(x / largest, p); },
      [p](double powers) { return std::pow(powers, 1 / p); });
}

}  // namespace embag::cuda
