// Weighted sums of rows: the forward pass and, on transposed bags, the table's gradient.
#include "ffi/cpu/kernels/bag_loop.h"
#include "ffi/cpu/kernels/dispatch.h"
#include "ffi/cpu/kernels/kernels.h"
#include "ffi/cpu/kernels/store.h"
#include "ffi/cpu/kernels/weights.h"

namespace embag::EMBAG_ISA {
namespace {

// The most vectors in a tile. A row wider than a tile takes several passes over the bag, each with
// new trips to memory. On Zen 5, rows of 256 and 512 floats took a third less time with 16 AVX-512
// vectors in a tile than with 8.
constexpr int kMaxSumVectors = kRegisters == 32 ? 16 : kVectorBytes == 32 ? 14 : 8;
// Unpacking codes takes more registers.
constexpr int kMaxCodeVectors = kRegisters == 32 ? 16 : kVectorBytes == 32 ? 12 : 8;
// Wider sums go to sum_wide.cc. Up to 1 KB, tiles were as fast as that kernel on Zen 3. On Zen 5
// they were faster at every width that was tried, which went up to 4 KB.
constexpr int64_t kMaxTiledBytes = kVectorBytes == 64 ? 4096 : 1024;

// Plain sums have no weights and no padding row, which shortens the loop over the ids.
enum class Terms { kPlain, kWeighted, kAtArgmax };

template <typename Ts, typename TileT, Terms kTerms>
class SumReducer {
  using Sum = typename Ts::Sum;
  static constexpr int N = TileT::kLanes;
  using V = Carried<Sum, N>;

 public:
  EMBAG_INLINE SumReducer(const PoolJob& job, TileT tile)
      : job_(job), tile_(tile), weights_(job.weights) {
    EMBAG_UNROLL for (int v = 0; v < TileT::kVectors; ++v) sums_[v] = V{};
  }

  EMBAG_INLINE void Add(const typename Ts::Element* row, int64_t element, int64_t position,
                        int64_t /*in_bag*/) {
    EMBAG_UNROLL for (int v = 0; v < TileT::kVectors; ++v) {
      const V values = BitCast<V>(Load<Sum, N>(row + tile_.Offset(v)));
      if constexpr (kTerms == Terms::kPlain) {
        sums_[v] += values;
      } else if constexpr (kTerms == Terms::kAtArgmax) {
        const auto argmax = LoadLaneInts<Sum, N>(job_.argmax + element + tile_.Offset(v));
        sums_[v] += argmax == job_.position_in_bag[position] ? weights_[position] * values : V{};
      } else {
        sums_[v] += weights_[position] * values;
      }
    }
  }

  // For a quantized row. The scale is multiplied into the weight and the offsets are summed
  // separately, so each code costs one multiply-add.
  template <int kBits>
  EMBAG_INLINE void Add(const CodedRow<kBits>& row, int64_t, int64_t position, int64_t) {
    const Sum weight = kTerms == Terms::kPlain ? 1 : weights_[position];
    const Sum factor = weight * row.scale;
    offset_ += weight * row.offset;
    EMBAG_UNROLL for (int v = 0; v < TileT::kVectors; ++v) {
      sums_[v] += factor * BitCast<V>((row + tile_.Offset(v)).template LoadCodes<Sum, N>());
    }
  }

  EMBAG_INLINE void Finish(int64_t bag, int64_t column) {
    if constexpr (kIsCodes<typename Ts::Element>) {
      EMBAG_UNROLL for (int v = 0; v < TileT::kVectors; ++v) sums_[v] += offset_;
    }
    if (job_.divisors) {
      const Sum divisor = static_cast<const Sum*>(job_.divisors)[bag];
      EMBAG_UNROLL for (int v = 0; v < TileT::kVectors; ++v) {
        sums_[v] = divisor == 0 ? V{} : sums_[v] / divisor;
      }
    }
    StoreTile<Ts>(sums_, tile_, job_.out, job_.out_rows ? job_.out_rows[bag] : bag, column);
  }

 private:
  const PoolJob& job_;
  const TileT tile_;
  const Weights<Sum> weights_;
  V sums_[TileT::kVectors];
  Sum offset_ = 0;
};

template <Terms kTerms, int kMaxVectors, typename Ts>
bool SumWith(Ts, const PoolJob& job, int64_t first, int64_t last) {
  return WithTile<Ts, kMaxVectors>(job.table.width, [&](auto tile) {
    using TileT = decltype(tile);
    return ReduceBags<Ts, TileT, SumReducer<Ts, TileT, kTerms>, kTerms != Terms::kPlain>(job, first,
                                                                                         last);
  });
}

}  // namespace

bool SumBags(const PoolJob& job, int64_t first, int64_t last) {
  if (job.argmax) {  // Only transposed bags have an argmax, and their ids are 32-bit.
    return WithFloatTypes<int32_t>(job.table.type, job.accumulation_type, [&](auto types) {
      return SumWith<Terms::kAtArgmax, 4>(types, job, first, last);
    });
  }
  const int64_t sum_bytes = job.table.width * SizeOf(job.accumulation_type);
  if (sum_bytes > kMaxTiledBytes && !CodeBits(job.table.type)) return SumWideBags(job, first, last);
  return WithTableTypes(job.table, job.accumulation_type, job.bags, [&](auto types) {
    using Ts = decltype(types);
    constexpr int kMost = kIsCodes<typename Ts::Element> ? kMaxCodeVectors : kMaxSumVectors;
    if constexpr (!Ts::kRare && sizeof(typename Ts::Sum) == 4) {
      if (!job.weights && !job.bags.InRange(job.bags.padding))
        return SumWith<Terms::kPlain, kMost>(types, job, first, last);
    }
    return SumWith<Terms::kWeighted, kMost>(types, job, first, last);
  });
}

}  // namespace embag::EMBAG_ISA
