// Operations that copy rows bit for bit: a lookup of single ids, multi_take and put_rows.
#include "ffi/cuda/ops/ops.h"
#include "ffi/cuda/ops/table_groups.cuh"

namespace embag::cuda {
namespace {

// Any float type's elements, as N 16-bit words.
template <int N>
using Bits = Pack<uint16_t, N>;

template <int N>
EMBAG_DEVICE void* PackAt(const DenseView& matrix, int64_t row, int64_t pack) {
  return matrix.Row(row) + pack * sizeof(Bits<N>);
}

// The result for an id that is not valid: NaN or zeros. All bits set is a NaN in each float type.
template <int N>
EMBAG_DEVICE Bits<N> Filler(bool is_nan) {
  Bits<N> bits;
  EMBAG_UNROLL for (int lane = 0; lane < N; ++lane) bits[lane] = is_nan ? 0xffff : 0;
  return bits;
}

template <int N>
void CopyAs(const PoolJob job, Call& call) {
  const int64_t packs = job.out.RowBytes() / sizeof(Bits<N>);
  ForEachPack(call, job.out.rows, packs, [=] __device__(int64_t position, int64_t pack) {
    const int64_t id = job.bags.Id(position);
    Bits<N> bits = Filler<N>(job.nan_on_bad_id && job.bags.IsBad(id));
    if (job.bags.IsValid(id)) bits = Read<Bits<N>>(PackAt<N>(job.table, id, pack));
    Write(bits, PackAt<N>(job.out, position, pack));
  });
}

template <int N>
void PutAs(const PutJob job, Call& call) {
  const int64_t packs = job.table.RowBytes() / sizeof(Bits<N>);
  ForEachPack(call, job.bags.num_ids, packs, [=] __device__(int64_t position, int64_t pack) {
    const int64_t id = job.bags.Id(position);
    if (!job.bags.IsValid(id)) return;
    Write(Read<Bits<N>>(PackAt<N>(job.rows, position, pack)), PackAt<N>(job.table, id, pack));
  });
}

// Threads are assigned to the joined rows' columns, so tables of any widths keep them all busy.
template <int N>
void JoinAs(const TableGroup group, bool nan_on_bad_id, Call& call) {
  const int64_t packs = group.joined.RowBytes() / sizeof(Bits<N>);
  const int64_t lanes = sizeof(Bits<N>) / SizeOf(group.joined.type);
  ForEachPack(call, group.joined.rows, packs, [=] __device__(int64_t sample, int64_t pack) {
    const int64_t column = pack * lanes, index = group.AtColumn(column);
    const Member& member = group.members[index];
    const int64_t id = group.Id(sample, index);
    Bits<N> bits = Filler<N>(nan_on_bad_id);
    if (0 <= id && id < member.table.rows) {
      bits = Read<Bits<N>>(member.table.Row(id, column - member.first_column));
    }
    Write(bits, PackAt<N>(group.joined, sample, pack));
  });
}

// Calls f(shape), whose lanes count 16-bit words.
template <typename F>
void With16BitWords(int lanes, Float type, F f) {
  WithLanes<uint16_t, float>(lanes * SizeOf(type) / 2, f);
}

}  // namespace

void CopyRows(const PoolJob& job, Call& call) {
  With16BitWords(CommonLanes({job.table, job.out}), job.out.type,
                 [&](auto shape) { CopyAs<decltype(shape)::kLanes>(job, call); });
}

void PutRows(const PutJob& job, Call& call) {
  With16BitWords(CommonLanes({job.table, job.rows}), job.table.type,
                 [&](auto shape) { PutAs<decltype(shape)::kLanes>(job, call); });
}

void MultiTake(const MultiTakeJob& job, Call& call) {
  for (const TableGroup& group : GroupTables(job)) {
    With16BitWords(group.lanes, job.joined.type, [&](auto shape) {
      JoinAs<decltype(shape)::kLanes>(group, job.nan_on_bad_id, call);
    });
  }
}

}  // namespace embag::cuda
