// Plain lookups: bags of one id, copied bit for bit.
#include "ffi/cpu/kernels/dispatch.h"
#include "ffi/cpu/kernels/kernels.h"
#include "ffi/cpu/kernels/prefetch.h"

namespace embag::EMBAG_ISA {
namespace {

template <typename Id, int kBytes>
bool Copy(const PoolJob& job, int64_t first, int64_t last) {
  using Piece = Vec<uint8_t, kBytes>;
  const BagCSR bags = job.bags;
  const auto* ids = static_cast<const Id*>(bags.ids);
  const int64_t bytes = job.table.RowBytes(), out_stride = job.out.stride * SizeOf(job.out.type);
  const char* table = job.table.Row(0);
  const Prefetcher<Id> prefetcher(ids, job.table, first, last, bytes);

  bool bad = false;
  char* out = job.out.Row(0);
  const uint32_t* out_rows = job.out_rows;
  for (int64_t position = first; position < last; ++position) {
    char* to = out + (out_rows ? out_rows[position] : position) * out_stride;
    prefetcher.Fetch(position, 0);
    const int64_t id = ids[position];
    if (__builtin_expect(!bags.IsValid(id), 0)) {
      bad |= bags.IsBad(id);
      __builtin_memset(to, 0, bytes);
      continue;
    }
    const char* from = table + id * bytes;
    for (int64_t at = 0; at < bytes - kBytes; at += kBytes) {
      StoreBytes(LoadBytes<Piece>(from + at), to + at);
    }
    StoreBytes(LoadBytes<Piece>(from + bytes - kBytes), to + bytes - kBytes);
  }
  return bad;
}

}  // namespace

bool CopyRows(const PoolJob& job, int64_t first, int64_t last) {
  return WithLanes<kVectorBytes>(job.table.RowBytes(), [&](auto bytes) {
    constexpr int kBytes = decltype(bytes)::value;
    return (job.bags.wide_ids ? Copy<int64_t, kBytes> : Copy<int32_t, kBytes>)(job, first, last);
  });
}

}  // namespace embag::EMBAG_ISA
