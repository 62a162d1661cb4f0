// Covers a row's columns exactly once, as work in place needs: with whole vectors, and then with
// ever smaller ones.
#pragma once

#include "ffi/cpu/kernels/dispatch.h"

namespace embag::EMBAG_ISA {

// Calls f(width). For rows of float, the usual narrow widths come as constants, because a loop over
// so few columns costs more than their arithmetic.
template <typename Element, typename F>
EMBAG_INLINE auto WithWidth(int64_t width, F f) {
  if constexpr (std::is_same_v<Element, float>) {
    if (width == 1) return f(std::integral_constant<int64_t, 1>{});
    if (width == 8) return f(std::integral_constant<int64_t, 8>{});
    if (width == 16) return f(std::integral_constant<int64_t, 16>{});
    if (width == 32) return f(std::integral_constant<int64_t, 32>{});
    if (width == 64) return f(std::integral_constant<int64_t, 64>{});
  }
  return f(width);
}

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

// ForColumns for vectors of Sum, a cache line of Element at a time. Calls at_line(first byte)
// before each whole line, and before what is left.
template <typename Element, typename Sum, typename AtLine, typename F>
EMBAG_INLINE void ForLines(int64_t width, AtLine at_line, F f) {
  constexpr int kFull = kFullLanes<Sum>, kLine = kLineBytes / sizeof(Element);
  int64_t column = 0;
  for (; column + kLine <= width; column += kLine) {
    at_line(column * sizeof(Element));
    EMBAG_UNROLL for (int v = 0; v < kLine / kFull; ++v) {
      f(std::integral_constant<int, kFull>{}, column + v * kFull);
    }
  }
  if (column == width) return;
  at_line(column * sizeof(Element));
  ForColumns<kFull>(width - column,
                    [&](auto lanes, int64_t at) EMBAG_INLINE_LAMBDA { f(lanes, column + at); });
}

}  // namespace embag::EMBAG_ISA
