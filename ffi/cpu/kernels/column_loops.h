// Loops over a row's columns, with full vectors and then with ever smaller ones. Unlike the tiles
// in dispatch.h, they visit each column exactly once, as updates in place need.
#pragma once

#include "ffi/cpu/kernels/dispatch.h"

namespace embag::EMBAG_ISA {

// Calls f(width). For rows of float, the usual widths come as constants, because a loop over
// so few columns costs more than their arithmetic.
template <typename Element, typename F>
EMBAG_INLINE auto WithWidth(int64_t width, F f) {
  if constexpr (std::is_same_v<Element, float>) {
    if (width == 1) return f(std::integral_constant<int64_t, 1>{});
    if (width == 8) return f(std::integral_constant<int64_t, 8>{});
    if (width == 16) return f(std::integral_constant<int64_t, 16>{});
    if (width == 32) return f(std::integral_constant<int64_t, 32>{});
    if (width == 64) return f(std::integral_constant<int64_t, 64>{});
    if (width == 128) return f(std::integral_constant<int64_t, 128>{});
  }
  return f(width);
}

// ForColumns for only the last width % (2 * kColumns) columns.
template <int kColumns, typename F>
EMBAG_INLINE void ForRemainders(int64_t width, F f) {
  if constexpr (kColumns > 0) {
    if (width & kColumns) f(std::integral_constant<int, kColumns>{}, width & -(2 * kColumns));
    ForRemainders<kColumns / 2>(width, f);
  }
}

// Calls f(count, first column) until the row is covered. The count is a compile-time constant: for
// kColumns = 8 and a width of 21, the calls are f(8, 0), f(8, 8), f(4, 16) and f(1, 20).
template <int kColumns, typename F>
EMBAG_INLINE void ForColumns(int64_t width, F f) {
  for (int64_t column = 0; column + kColumns <= width; column += kColumns) {
    f(std::integral_constant<int, kColumns>{}, column);
  }
  if (width % kColumns != 0) ForRemainders<kColumns / 2>(width, f);
}

// ForColumns with vectors of Sum, taking a cache line of Elements at a time. Before each line, and
// before a partial last one, it calls at_line(the line's byte offset in the row).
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
