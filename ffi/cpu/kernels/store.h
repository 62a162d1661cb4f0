// Writes finished sums in the result's type, rounding once.
#pragma once

#include "ffi/cpu/simd/vector.h"

namespace embag::EMBAG_ISA {

void StoreAs(const float* values, int64_t count, Float type, void* to);
void StoreAs(const double* values, int64_t count, Float type, void* to);

template <typename Sum, typename TileT>
EMBAG_INLINE void StoreTile(const Vec<Sum, TileT::kLanes> (&values)[TileT::kVectors], TileT tile,
                            const Matrix& out, int64_t row, int64_t column) {
  const int64_t first = row * out.stride + column;
  // A conversion is a call, so that the output's type does not multiply the number of kernels.
  const bool converts = SizeOf(out.type) != sizeof(Sum);
  alignas(kVectorBytes) Sum staged[TileT::kCapacity];
  Sum* to = converts ? staged : static_cast<Sum*>(out.data) + first;
  EMBAG_UNROLL for (int v = 0; v < TileT::kVectors; ++v) StoreBytes(values[v], to + tile.Offset(v));
  if (converts) {
    StoreAs(staged, tile.columns, out.type, out.Row(row, column));
  }
}

}  // namespace embag::EMBAG_ISA
