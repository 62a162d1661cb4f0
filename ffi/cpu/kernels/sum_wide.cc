// Weighted sums of rows that are too wide for the registers. kGroup rows at a time are read side by
// side from end to end, and added to a sum in the first-level cache. On Zen 3, rows of 2 KB took up
// to a fifth less time this way than in tiles. Reading one row at a time was far slower.
#include "ffi/cpu/kernels/column_loops.h"
#include "ffi/cpu/kernels/kernels.h"
#include "ffi/cpu/kernels/store.h"
#include "ffi/cpu/kernels/weights.h"

namespace embag::EMBAG_ISA {
namespace {

constexpr int kGroup = 8;
constexpr int64_t kSumBytes = 8192;  // Wider rows are summed in parts.

template <typename Element, typename Sum>
struct Group {
  const Element* rows[kGroup];
  Sum weights[kGroup];
  uintptr_t later[kGroup];  // rows to prefetch, whose ids are not checked
};

template <int kRows, typename Element, typename Sum>
EMBAG_INLINE void AddRows(const Group<Element, Sum>& group, int first, int64_t width,
                          Sum* __restrict sums) {
  constexpr int kFull = kFullLanes<Sum>, kLine = kLineBytes / sizeof(Element);
  ForColumns<kLine>(width, [&](auto columns, int64_t column) EMBAG_INLINE_LAMBDA {
    constexpr int N = columns < kFull ? columns : kFull, kVectors = columns / N;
    Vec<Sum, N> totals[kVectors];
    EMBAG_UNROLL for (int v = 0; v < kVectors; ++v) totals[v] = Load<Sum, N>(sums + column + v * N);
    EMBAG_UNROLL for (int i = first; i < first + kRows; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(group.later[i] + column * sizeof(Element)));
      EMBAG_UNROLL for (int v = 0; v < kVectors; ++v) {
        totals[v] += group.weights[i] * Load<Sum, N>(group.rows[i] + column + v * N);
      }
    }
    EMBAG_UNROLL for (int v = 0; v < kVectors; ++v) StoreBytes(totals[v], sums + column + v * N);
  });
}

// Sums columns [column, column + width) of one bag. No id at or past `stop` is prefetched.
template <typename Element, typename Sum>
bool SumPart(const PoolJob& job, int64_t bag, int64_t column, int64_t width, int64_t stop,
             Sum* sums) {
  const Weights<Sum> weights(job.weights);
  const auto* table = static_cast<const Element*>(job.table.data);
  const uintptr_t row_bytes = job.table.stride * sizeof(Element),
                  first_byte = column * sizeof(Element);
  Group<Element, Sum> group;
  int size = 0;
  bool bad = false;
  __builtin_memset(sums, 0, width * sizeof(Sum));
  for (int64_t position = job.bags.Begin(bag), end = job.bags.Begin(bag + 1); position < end;
       ++position) {
    const int64_t id = job.bags.Id(position);
    if (!job.bags.IsValid(id)) {
      bad |= job.bags.IsBad(id);
      continue;
    }
    const uintptr_t later = position + kGroup < stop ? job.bags.Id(position + kGroup) : id;
    group.rows[size] = table + id * job.table.stride + column;
    group.weights[size] = weights[position];
    group.later[size] = reinterpret_cast<uintptr_t>(table) + later * row_bytes + first_byte;
    if (++size < kGroup) continue;
    AddRows<kGroup>(group, 0, width, sums);
    size = 0;
  }
  ForRemainders<kGroup / 2>(size, [&](auto rows, int64_t first) EMBAG_INLINE_LAMBDA {
    AddRows<rows>(group, first, width, sums);
  });
  return bad;
}

template <typename Element, typename Sum>
bool SumWide(const PoolJob job, int64_t first, int64_t last) {
  constexpr int64_t kColumns = kSumBytes / sizeof(Sum);
  alignas(kLineBytes) Sum sums[kColumns];
  bool bad = false;
  for (int64_t bag = first; bag < last; ++bag) {
    for (int64_t column = 0; column < job.table.width; column += kColumns) {
      const int64_t left = job.table.width - column, width = left < kColumns ? left : kColumns;
      bad |= SumPart<Element>(job, bag, column, width, job.bags.Begin(last), sums);
      if (job.divisors) {
        const Sum divisor = static_cast<const Sum*>(job.divisors)[bag];
        ForColumns<kFullLanes<Sum>>(width, [&](auto lanes, int64_t at) EMBAG_INLINE_LAMBDA {
          using V = Vec<Sum, lanes>;
          StoreBytes(divisor == 0 ? V{} : LoadBytes<V>(sums + at) / divisor, sums + at);
        });
      }
      void* out = job.out.Row(job.out_rows ? job.out_rows[bag] : bag, column);
      if (SizeOf(job.out.type) == sizeof(Sum)) {
        __builtin_memcpy(out, sums, width * sizeof(Sum));
      } else {
        StoreAs(sums, width, job.out.type, out);
      }
    }
  }
  return bad;
}

}  // namespace

bool SumWideBags(const PoolJob& job, int64_t first, int64_t last) {
  return WithFloatTypes<void>(job.table.type, job.accumulation_type, [&](auto types) {
    using Ts = decltype(types);
    return SumWide<typename Ts::Element, typename Ts::Sum>(job, first, last);
  });
}

}  // namespace embag::EMBAG_ISA
