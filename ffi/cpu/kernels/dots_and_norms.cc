// Kernels that reduce each id's row to one number: its dot with a cotangent, or its norm.
#include "ffi/cpu/kernels/dispatch.h"
#include "ffi/cpu/kernels/fold.h"
#include "ffi/cpu/kernels/kernels.h"
#include "ffi/cpu/kernels/prefetch.h"

namespace embag::EMBAG_ISA {
namespace {

// Sets out[position] to value(row), or to zero where the id is not valid.
template <typename Ts, typename Job, typename Value>
EMBAG_INLINE void MapRows(const Job& job, const Prefetcher<typename Ts::Id>& prefetcher,
                          int64_t begin, int64_t end, Value value) {
  const auto* table = static_cast<const typename Ts::Element*>(job.table.data);
  const auto* ids = static_cast<const typename Ts::Id*>(job.bags.ids);
  auto* out = static_cast<typename Ts::Sum*>(job.out.data);
  for (int64_t position = begin; position < end; ++position) {
    prefetcher.Fetch(position, 0);
    const int64_t id = ids[position];
    out[position] = job.bags.IsValid(id) ? value(RowOf(table, job.table, id)) : 0;
  }
}

template <typename Ts, int N>
void Dots(const RowDotJob job, int64_t bag, int64_t begin, int64_t end) {
  using Sum = typename Ts::Sum;
  const Prefetcher<typename Ts::Id> prefetcher(job.bags.ids, job.table, begin, end,
                                               job.table.RowBytes());
  const RowFolder<Sum, N> fold_row(job.table.width);
  for (; begin < end; ++bag) {
    const int64_t bag_end = job.bags.Begin(bag + 1) < end ? job.bags.Begin(bag + 1) : end;
    if (bag_end <= begin) continue;
    const Sum* cotangent = static_cast<const Sum*>(job.cotangent.data) + bag * job.table.width;
    const Sum divisor = job.divisors ? static_cast<const Sum*>(job.divisors)[bag] : 1;
    MapRows<Ts>(job, prefetcher, begin, bag_end, [&](const auto& row) -> Sum {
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

template <typename Ts, int N>
void Norms(const NormJob job, int64_t begin, int64_t end) {
  const RowFolder<typename Ts::Sum, N> fold_row(job.table.width);
  const typename Ts::Sum factor = job.factor;
  MapRows<Ts>(job, {job.bags.ids, job.table, begin, end, job.table.RowBytes()}, begin, end,
              [&](const auto& row) { return Norm(fold_row, row, job.table.width, job.p, factor); });
}

template <bool kAnyColumn, typename Job, typename F>
EMBAG_INLINE void WithTypesAndLanes(const Job& job, F f) {
  WithTableTypes<kAnyColumn>(job.table, job.out.type, job.bags, [&](auto types) {
    WithLanesOf<decltype(types)>(job.table.width, [&](auto lanes) { f(types, lanes); });
  });
}

}  // namespace

void RowDots(const RowDotJob& job, int64_t bag, int64_t begin, int64_t end) {
  WithTypesAndLanes<false>(job, [&](auto types, auto lanes) {
    Dots<decltype(types), decltype(lanes)::value>(job, bag, begin, end);
  });
}

void RowNorms(const NormJob& job, int64_t begin, int64_t end) {
  WithTypesAndLanes<true>(job, [&](auto types, auto lanes) {
    Norms<decltype(types), decltype(lanes)::value>(job, begin, end);
  });
}

}  // namespace embag::EMBAG_ISA
