// Plain lookups: bags of one id, copied bit for bit.
#include "ffi/cpu/kernels/dispatch.h"
#include "ffi/cpu/kernels/kernels.h"
#include "ffi/cpu/kernels/prefetch.h"

namespace embag::EMBAG_ISA {
namespace {

// A row is copied in pieces of kBytes, of which the last may overlap the one before it. kPieces is
// their number, or 0 for any. Unrolled loops leave room for more rows to be on their way at once.
template <typename Id, int kBytes, int kPieces>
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
    prefetcher.template Fetch<kPieces * kBytes>(position, 0);
    const int64_t id = ids[position];
    if (__builtin_expect(!bags.IsValid(id), 0)) {
      bad |= bags.IsBad(id);
      __builtin_memset(to, 0, bytes);
      continue;
    }
    const char* from = table + id * bytes;
    const auto copy = [=](int64_t at)
                          EMBAG_INLINE_LAMBDA { StoreBytes(LoadBytes<Piece>(from + at), to + at); };
    if constexpr (kPieces > 0) {
      EMBAG_UNROLL for (int piece = 0; piece < kPieces - 1; ++piece) copy(piece * kBytes);
    } else {
      for (int64_t at = 0; at < bytes - kBytes; at += kBytes) copy(at);
    }
    copy(bytes - kBytes);
  }
  return bad;
}

}  // namespace

bool CopyRows(const PoolJob& job, int64_t first, int64_t last) {
  return WithLanes<kVectorBytes>(job.table.RowBytes(), [&](auto bytes) {
    constexpr int kBytes = decltype(bytes)::value;
    constexpr int kMostPieces = kBytes == kVectorBytes ? 16 : 2;
    const int64_t pieces = (job.table.RowBytes() + kBytes - 1) / kBytes;
    if (job.bags.wide_ids) return Copy<int64_t, kBytes, 0>(job, first, last);
    if (pieces > kMostPieces) return Copy<int32_t, kBytes, 0>(job, first, last);
    return WithVectors<kBytes, kMostPieces>(pieces, [&](auto tile) {
      return Copy<int32_t, kBytes, decltype(tile)::kVectors>(job, first, last);
    });
  });
}

}  // namespace embag::EMBAG_ISA
