// Kernels that fold each id's row into one number: its dot with a cotangent, or its norm.
#include "ffi/cpu/kernels/dispatch.h"
#include "ffi/cpu/kernels/kernels.h"
#include "ffi/cpu/kernels/prefetch.h"

namespace embag::EMBAG_ISA {
namespace {

constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kLarger = [](auto a, auto b) { return ((a > b) | (a != a)) ? a : b; };

// Folds term(column), a vector of N terms, over a row. Zero must be neutral to `fold`.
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
  Vec<LaneInt<Sum>, N> fresh_{};  // the lanes of an overlapping last vector not yet folded
};

// Sets out[position] to value(row), or to zero where the id does not count.
template <typename Ts, typename Job, typename Value>
EMBAG_INLINE void MapRows(const Job& job, const Prefetcher<typename Ts::Id>& prefetcher,
                          int64_t begin, int64_t end, Value value) {
  const auto* table = static_cast<const typename Ts::Element*>(job.table.data);
  const auto* ids = static_cast<const typename Ts::Id*>(job.bags.ids);
  auto* out = static_cast<typename Ts::Sum*>(job.out.data);
  for (int64_t position = begin; position < end; ++position) {
    prefetcher.Fetch(position, 0);
    const int64_t id = ids[position];
    out[position] = job.bags.Counts(id) ? value(table + id * job.table.width) : 0;
  }
}

template <typename Ts, int N>
void Dots(const RowDotJob job, int64_t bag, int64_t begin, int64_t end) {
  using Sum = typename Ts::Sum;
  const Prefetcher<typename Ts::Id> prefetcher(job.bags, job.table, begin, end,
                                               job.table.RowBytes());
  const RowFolder<Sum, N> fold_row(job.table.width);
  for (; begin < end; ++bag) {
    const int64_t bag_end = job.bags.Begin(bag + 1) < end ? job.bags.Begin(bag + 1) : end;
    if (bag_end <= begin) continue;
    const Sum* cotangent = static_cast<const Sum*>(job.cotangent.data) + bag * job.table.width;
    const Sum divisor = job.divisors ? static_cast<const Sum*>(job.divisors)[bag] : 1;
    MapRows<Ts>(job, prefetcher, begin, bag_end, [&](const auto* row) -> Sum {
      if (divisor == 0) return 0;
      const auto term = [&](int64_t c) {
        return Load<Sum, N>(row + c) * Load<Sum, N>(cotangent + c);
      };
      const Sum dot = fold_row(term, kAdd);
      return job.divisors ? dot / divisor : dot;
    });
    begin = bag_end;
  }
}

template <typename Sum, int N, typename Element>
EMBAG_INLINE Sum Norm(const RowFolder<Sum, N>& fold_row, const Element* row, int64_t width,
                      double p) {
  const auto magnitude = [&](int64_t column) {
    const auto values = Load<Sum, N>(row + column);
    return values < 0 ? -values : values;
  };
  if (p == 1) return fold_row(magnitude, kAdd);
  if (p == 2) {
    const auto square = [&](int64_t c) { return Load<Sum, N>(row + c) * Load<Sum, N>(row + c); };
    const Sum squares = fold_row(square, kAdd);
    if (0x1p-80 < squares && squares < 0x1p120) return __builtin_sqrt(squares);
  }
  // Dividing by the largest element first keeps the powers from overflowing or vanishing.
  const double largest = fold_row(magnitude, kLarger);
  if (__builtin_isinf(p) || largest == 0 || !__builtin_isfinite(largest)) return largest;
  double powers = 0;
  for (int64_t column = 0; column < width; ++column) {
    powers += __builtin_pow(__builtin_fabs(Load<Sum, 1>(row + column)[0]) / largest, p);
  }
  return largest * __builtin_pow(powers, 1 / p);
}

template <typename Ts, int N>
void Norms(const NormJob job, int64_t begin, int64_t end) {
  const RowFolder<typename Ts::Sum, N> fold_row(job.table.width);
  MapRows<Ts>(job, {job.bags, job.table, begin, end, job.table.RowBytes()}, begin, end,
              [&](const auto* row) { return Norm(fold_row, row, job.table.width, job.p); });
}

template <typename Job, typename F>
EMBAG_INLINE void WithTypesAndLanes(const Job& job, F f) {
  WithTypes(job.table.type, job.out.type, job.bags, [&](auto types) {
    WithLanes<kFullLanes<typename decltype(types)::Sum>>(job.table.width,
                                                         [&](auto lanes) { f(types, lanes); });
  });
}

}  // namespace

void RowDots(const RowDotJob& job, int64_t bag, int64_t begin, int64_t end) {
  WithTypesAndLanes(job, [&](auto types, auto lanes) {
    Dots<decltype(types), decltype(lanes)::value>(job, bag, begin, end);
  });
}

void RowNorms(const NormJob& job, int64_t begin, int64_t end) {
  WithTypesAndLanes(job, [&](auto types, auto lanes) {
    Norms<decltype(types), decltype(lanes)::value>(job, begin, end);
  });
}

}  // namespace embag::EMBAG_ISA
