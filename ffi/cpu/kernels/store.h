// Writes finished sums in the result's type, rounding once.
#pragma once

#include "ffi/cpu/simd/vector.h"

namespace embag::EMBAG_ISA {

void StoreAs(const float* values, int64_t count, Float type, void* to);
void StoreAs(const double* values, int64_t count, Float type, void* to);

template <typename Ts, typename TileT, typename V>
EMBAG_INLINE void StoreTile(const V (&values)[TileT::kVectors], TileT tile, const DenseView& out,
                            int64_t row, int64_t column) {
  using Sum = typename Ts::Sum;
  using Element = typename Ts::Element;
  constexpr int N = TileT::kLanes;
  const int64_t first = row * out.stride + column;
  // Conversions are left to StoreAs, so that kernels are not compiled once per result type. The
  // exception is a short 16-bit row of the table's type, where that call costs as much as the bag.
  if constexpr (sizeof(Element) == 2 && sizeof(Sum) == 4 && TileT::kVectors <= 4) {
    if (out.type == (std::is_same_v<Element, Half> ? Float::kF16 : Float::kBF16)) {
      EMBAG_UNROLL for (int v = 0; v < TileT::kVectors; ++v) {
        Narrow<N>(BitCast<Vec<float, N>>(values[v]),
                  static_cast<Element*>(out.data) + first + tile.Offset(v));
      }
      return;
    }
  }
  const bool converts = SizeOf(out.type) != sizeof(Sum);
  alignas(kVectorBytes) Sum unrounded[TileT::kCapacity];
  Sum* to = converts ? unrounded : static_cast<Sum*>(out.data) + first;
  EMBAG_UNROLL for (int v = 0; v < TileT::kVectors; ++v) StoreBytes(values[v], to + tile.Offset(v));
  if (converts) StoreAs(unrounded, tile.columns, out.type, out.Row(row, column));
}

}  // namespace embag::EMBAG_ISA
