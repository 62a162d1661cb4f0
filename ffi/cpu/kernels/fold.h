// Reduces a row to one number, such as a dot product or a norm.
#pragma once

#include "ffi/cpu/kernels/rows.h"

namespace embag::EMBAG_ISA {

inline constexpr auto kAdd = [](auto a, auto b) { return a + b; };
inline constexpr auto kLarger = [](auto a, auto b) { return ((a > b) | (a != a)) ? a : b; };

// Combines a row's terms with `fold`, where term(column) gives the N terms from that column on.
// fold(x, 0) must be x.
template <typename Sum, int N>
class RowFolder {
  using V = Vec<Sum, N>;

 public:
  EMBAG_INLINE explicit RowFolder(int64_t width) : width_(width) {
    for (int lane = 0; lane < N; ++lane) fresh_[lane] = lane >= N - width % N ? -1 : 0;
  }

  template <typename Term, typename Fold>
  EMBAG_INLINE Sum operator()(Term term, Fold fold) const {
    V even = term(0), odd{};
    int64_t column = N;
    for (; column + 2 * N <= width_; column += 2 * N) {
      odd = fold(odd, term(column));
      even = fold(even, term(column + N));
    }
    if (column + N <= width_) odd = fold(odd, term(column));
    if (width_ % N != 0) even = fold(even, fresh_ != 0 ? term(width_ - N) : V{});
    return FoldLanes<Sum, N>(fold(even, odd), fold);
  }

 private:
  int64_t width_;
  Vec<LaneInt<Sum>, N> fresh_{};  // marks the last vector's lanes that no other vector covers
};

// Returns the row's p-norm times `factor`. The factor is applied before the norm can overflow.
template <typename Sum, int N, typename Row>
EMBAG_INLINE Sum Norm(const RowFolder<Sum, N>& fold_row, const Row& row, int64_t width, double p,
                      Sum factor = 1) {
  const auto magnitude = [&](int64_t column) {
    const auto values = Load<Sum, N>(row + column);
    return values < 0 ? -values : values;
  };
  if (p == 1) return fold_row([&](int64_t c) { return magnitude(c) * factor; }, kAdd);
  if (p == 2) {
    const auto square = [&](int64_t c) { return Load<Sum, N>(row + c) * Load<Sum, N>(row + c); };
    const Sum squares = fold_row(square, kAdd);
    if (0x1p-80 < squares && squares < 0x1p120) return __builtin_sqrt(squares) * factor;
  }
  // Dividing by the largest element first keeps the powers from overflowing or vanishing.
  const double largest = fold_row(magnitude, kLarger);
  if (__builtin_isinf(p) || largest == 0 || !__builtin_isfinite(largest)) return largest * factor;
  double powers = 0;
  for (int64_t column = 0; column < width; ++column) {
    powers += __builtin_pow(__builtin_fabs(Load<Sum, 1>(row + column)[0]) / largest, p);
  }
  return largest * factor * __builtin_pow(powers, 1 / p);
}

}  // namespace embag::EMBAG_ISA
