// Covers a row's columns exactly once, as work in place needs: with whole vectors, and then with
// ever smaller ones.
#pragma once

#include "ffi/cpu/kernels/dispatch.h"

namespace embag::EMBAG_ISA {

template <int kColumns, typename F>
EMBAG_INLINE void ForRemainders(int64_t width, F f) {
  if constexpr (kColumns > 0) {
    if (width & kColumns) f(std::integral_constant<int, kColumns>{}, width & -(2 * kColumns));
    ForRemainders<kColumns / 2>(width, f);
  }
}

// Calls f(count, first column), where the count is a tag that holds a power of two up to kColumns.
template <int kColumns, typename F>
EMBAG_INLINE void ForColumns(int64_t width, F f) {
  for (int64_t column = 0; column + kColumns <= width; column += kColumns) {
    f(std::integral_constant<int, kColumns>{}, column);
  }
  if (width % kColumns != 0) ForRemainders<kColumns / 2>(width, f);
}

}  // namespace embag::EMBAG_ISA
