// Reduces each id's row to its dot with a cotangent, or to its norm, on a team of threads per id.
#include "ffi/cuda/kernels/dispatch.cuh"
#include "ffi/cuda/kernels/fold.cuh"
#include "ffi/cuda/kernels/rows.cuh"
#include "ffi/cuda/ops/offsets.cuh"
#include "ffi/cuda/ops/ops.h"

namespace embag::cuda {
namespace {

// Returns one thread's share of a dot. It loads kGroup packs of the row before it uses any.
template <typename S>
EMBAG_DEVICE typename S::Sum ShareOfDot(const RowDotJob& job, const Table& table, int64_t id,
                                        int64_t bag, int64_t packs) {
  using Sum = typename S::Sum;
  constexpr int N = S::kLanes, kGroup = 4;
  Sum dot = 0;
  for (int64_t first = threadIdx.x; first < packs; first += kGroup * blockDim.x) {
    RowPack<typename S::Element, N> parts[kGroup] = {};
    EMBAG_UNROLL for (int i = 0; i < kGroup; ++i) {
      const int64_t pack = first + i * blockDim.x;
      if (pack < packs) parts[i] = ReadRow<typename S::Element, N>(table, id, pack * N);
    }
    EMBAG_UNROLL for (int i = 0; i < kGroup; ++i) {
      const int64_t pack = first + i * blockDim.x;
      if (pack >= packs) break;
      const auto row = Decode<Sum>(parts[i], job.table.type);
      const auto cotangent = ReadAt<Sum, N>(job.cotangent, bag, pack * N);
      EMBAG_UNROLL for (int lane = 0; lane < N; ++lane) dot += row[lane] * cotangent[lane];
    }
  }
  return dot;
}

// `bag_ids` holds each position's bag, or is null when the bags are of one size.
template <typename S>
void DotsAs(S, const RowDotJob job, const int32_t* bag_ids, Call& call) {
  using Sum = typename S::Sum;
  const int64_t packs = job.table.width / S::kLanes;
  const Table table(job.table);
  const auto each = [=] __device__(uint32_t position) {
    const int64_t bag =
        bag_ids ? bag_ids[position] : position / static_cast<uint32_t>(job.bags.bag_size);
    const int64_t id = bag < job.bags.num_bags ? job.bags.Id(position) : -1;
    const Sum divisor = !job.bags.IsValid(id) ? 0
                        : job.divisors        ? static_cast<const Sum*>(job.divisors)[bag]
                                              : 1;
    const Sum dot =
        divisor == 0 ? 0 : FoldTeam(ShareOfDot<S>(job, table, id, bag, packs), Plus{}) / divisor;
    if (LeadsTeam()) static_cast<Sum*>(job.out.data)[position] = dot;
  };
  ForEach<kThreadsAt64Registers>(call, job.bags.num_ids, each, TeamFor(packs));
}

template <typename S>
EMBAG_DEVICE typename S::Sum NormOfRow(const NormJob& job, const Table& table, int64_t id,
                                       int64_t packs) {
  using Sum = typename S::Sum;
  const auto read = [&](int64_t pack) {
    const auto part = ReadRow<typename S::Element, S::kLanes>(table, id, pack * S::kLanes);
    return Decode<Sum>(part, job.table.type);
  };
  if constexpr (S::kLanes == 1) {
    if (job.p != 2) return Norm<Sum>(packs, read, job.p, job.factor);
  }
  return EuclideanNorm<Sum>(packs, read, job.factor);
}

template <typename S>
void NormsAs(S, const NormJob job, const Segments bags, Call& call) {
  const int64_t packs = job.table.width / S::kLanes;
  const Table table(job.table);
  const auto each = [=] __device__(int64_t position) {
    const int64_t id = position < bags.End() ? job.bags.Id(position) : -1;
    const typename S::Sum norm = job.bags.IsValid(id) ? NormOfRow<S>(job, table, id, packs) : 0;
    if (LeadsTeam()) static_cast<typename S::Sum*>(job.out.data)[position] = norm;
  };
  ForEach<(S::kLanes == 1 ? kThreadsAt64Registers : kThreadsAt40Registers)>(call, job.bags.num_ids,
                                                                            each, TeamFor(packs));
}

}  // namespace

void RowDot(const RowDotJob& job, Call& call) {
  if (job.table.width == 0) return call.Clear(job.out.data, job.out.Bytes());
  int32_t* bag_ids = nullptr;
  if (job.bags.offsets) {
    bag_ids = call.Take<int32_t>(job.bags.num_ids);
    const Segments bags = CheckedSegments(job.bags, call);
    ForEach(call, bags.terms, [=] __device__(int64_t i) { bag_ids[i] = bags.At(i); });
  }
  WithTableShape(job.table.type, job.out.type, CommonLanes({job.table, job.cotangent}),
                 [&](auto shape) { DotsAs(shape, job, bag_ids, call); });
}

void IdNorms(const NormJob& job, Call& call) {
  const Segments bags = CheckedSegments(job.bags, call);
  // Only the kernels that take one column at a time are compiled for a p other than 2.
  WithTableShape(job.table.type, job.out.type, job.p == 2 ? CommonLanes({job.table}) : 1,
                 [&](auto shape) { NormsAs(shape, job, bags, call); });
}

}  // namespace embag::cuda
