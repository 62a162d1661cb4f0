// Column-wise maxima of rows. The first of tied positions wins, and so does the first NaN.
#include "ffi/cpu/kernels/bag_loop.h"
#include "ffi/cpu/kernels/dispatch.h"
#include "ffi/cpu/kernels/kernels.h"
#include "ffi/cpu/kernels/store.h"
#include "ffi/cpu/kernels/weights.h"

namespace embag::EMBAG_ISA {
namespace {

template <typename Ts, typename TileT, bool kWritesArgmax>
class MaxReducer {
  using Sum = typename Ts::Sum;
  static constexpr int N = TileT::kLanes;
  using V = Vec<Sum, N>;
  using Positions = Vec<LaneInt<Sum>, N>;

 public:
  EMBAG_INLINE MaxReducer(const PoolJob& job, TileT tile)
      : job_(job), tile_(tile), weights_(job.weights) {
    EMBAG_UNROLL for (int v = 0; v < TileT::kVectors; ++v) {
      best_[v] = V{};
      argmax_[v] = Positions{} - 1;
    }
  }

  template <typename Row>
  EMBAG_INLINE void Add(const Row& row, int64_t /*element*/, int64_t position, int64_t in_bag) {
    const Sum weight = weights_[position];
    const auto positions = Splat<Positions>(static_cast<LaneInt<Sum>>(in_bag));
    if (empty_) {
      empty_ = false;
      EMBAG_UNROLL for (int v = 0; v < TileT::kVectors; ++v) {
        best_[v] = weight * Load<Sum, N>(row + tile_.Offset(v));
        argmax_[v] = positions;
      }
      return;
    }
    EMBAG_UNROLL for (int v = 0; v < TileT::kVectors; ++v) {
      const V values = weight * Load<Sum, N>(row + tile_.Offset(v));
      const auto keeps = (values <= best_[v]) | (best_[v] != best_[v]);
      best_[v] = keeps ? best_[v] : values;
      if constexpr (kWritesArgmax) argmax_[v] = keeps ? argmax_[v] : positions;
    }
  }

  EMBAG_INLINE void Finish(int64_t bag, int64_t column) {
    StoreTile<Ts>(best_, tile_, job_.out, bag, column);
    if constexpr (kWritesArgmax) {
      int32_t* to = job_.out_argmax + bag * job_.out.width + column;
      EMBAG_UNROLL for (int v = 0; v < TileT::kVectors; ++v) {
        StoreBytes(__builtin_convertvector(argmax_[v], Vec<int32_t, N>), to + tile_.Offset(v));
      }
    }
  }

 private:
  const PoolJob& job_;
  const TileT tile_;
  const Weights<Sum> weights_;
  bool empty_ = true;
  V best_[TileT::kVectors];
  Positions argmax_[TileT::kVectors];
};

template <bool kWritesArgmax, typename Ts>
bool MaxWith(Ts, const PoolJob& job, int64_t first, int64_t last) {
  return WithTile<Ts, kRegisters / 4>(job.table.width, [&](auto tile) {
    using TileT = decltype(tile);
    return ReduceBags<Ts, TileT, MaxReducer<Ts, TileT, kWritesArgmax>>(job, first, last);
  });
}

}  // namespace

bool MaxBags(const PoolJob& job, int64_t first, int64_t last) {
  return WithTableTypes(job.table, job.accumulation_type, job.bags, [&](auto types) {
    return job.out_argmax ? MaxWith<true>(types, job, first, last)
                          : MaxWith<false>(types, job, first, last);
  });
}

}  // namespace embag::EMBAG_ISA
