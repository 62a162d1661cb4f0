// Turns run-time types and widths into template arguments, passed to a lambda as tags.
#pragma once

#include "ffi/cpu/simd/vector.h"

namespace embag::EMBAG_ISA {

// The types of the table's elements, of the sums and of the ids.
template <typename Element_, typename Sum_, typename Id_>
struct Types {
  using Element = Element_;
  using Sum = Sum_;
  using Id = Id_;
  // Rare combinations get fewer tile sizes, which shortens the build. 16- and 32-bit tables are
  // seldom summed in float64, and 64-bit ids are sent only for a table that is too tall for 32
  // bits. Quantized tables use kAnyBits only in those two cases, for norms, and where a row's codes
  // end inside a byte.
  static constexpr bool kRare = (std::is_same_v<Sum, double> && !std::is_same_v<Element, double>) ||
                                std::is_same_v<Id, int64_t> ||
                                std::is_same_v<Element, Codes<kAnyBits>>;
};

template <typename Id, typename F>
EMBAG_INLINE auto WithFloatTypes(Float element, Float sum, F f) {
  const bool wide = sum == Float::kF64;
  switch (element) {
    case Float::kF16:
      return wide ? f(Types<Half, double, Id>{}) : f(Types<Half, float, Id>{});
    case Float::kBF16:
      return wide ? f(Types<BFloat16, double, Id>{}) : f(Types<BFloat16, float, Id>{});
    case Float::kF32:
      return wide ? f(Types<float, double, Id>{}) : f(Types<float, float, Id>{});
    default:
      return f(Types<double, double, Id>{});
  }
}

template <typename F>
EMBAG_INLINE auto WithTypes(Float element, Float sum, const BagCSR& bags, F f) {
  return bags.wide_ids ? WithFloatTypes<int64_t>(element, sum, f)
                       : WithFloatTypes<int32_t>(element, sum, f);
}

// WithTypes for a table that may be quantized. Pass kAnyColumn if the kernel's loads may start at
// any column. Otherwise each must start a multiple of its lanes from the row's start or end.
template <bool kAnyColumn = false, typename F>
EMBAG_INLINE auto WithTableTypes(const DenseView& table, Float sum, const BagCSR& bags, F f) {
  const int bits = CodeBits(table.type);
  if (bits == 0) return WithTypes(table.type, sum, bags, f);
  using Any = Codes<kAnyBits>;
  if (sum == Float::kF64) {
    return bags.wide_ids ? f(Types<Any, double, int64_t>{}) : f(Types<Any, double, int32_t>{});
  }
  if (bags.wide_ids) return f(Types<Any, float, int64_t>{});
  if constexpr (!kAnyColumn) {
    if (bits == 8) return f(Types<Codes<8>, float, int32_t>{});
    if (bits == 4 && table.width % 2 == 0) return f(Types<Codes<4>, float, int32_t>{});
    if (bits == 2 && table.width % 4 == 0) return f(Types<Codes<2>, float, int32_t>{});
  }
  return f(Types<Any, float, int32_t>{});
}

// Calls f(lanes) with the largest of N, N / 2, ..., 1 that does not exceed the width.
template <int N, typename F>
EMBAG_INLINE auto WithLanes(int64_t width, F f) {
  if constexpr (N > 1) {
    if (width < N) return WithLanes<N / 2>(width, f);
  }
  return f(std::integral_constant<int, N>{});
}

template <typename Ts, typename F>
EMBAG_INLINE auto WithLanesOf(int64_t width, F f) {
  constexpr int kFull = kFullLanes<typename Ts::Sum>;
  if constexpr (Ts::kRare) {
    return width < kFull ? WithLanes<1>(width, f) : f(std::integral_constant<int, kFull>{});
  } else {
    return WithLanes<kFull>(width, f);
  }
}

// The columns whose sums stay in registers for a bag. If the width is not a multiple of the lanes,
// the last vector overlaps the one before it: 20 columns in 8 lanes start at 0, 8 and 12. That
// needs no masks, which AVX2 and NEON lack for 16-bit elements, and never reads outside the row.
template <int kLanes_, int kVectors_, bool kWholeRow_>
struct Tile {
  static constexpr int kLanes = kLanes_;
  static constexpr int kVectors = kVectors_;
  static constexpr int kCapacity = kLanes * kVectors;
  static constexpr bool kWholeRow = kWholeRow_;  // if no row needs a second pass with this tile

  int64_t columns = kCapacity;

  EMBAG_INLINE int64_t Offset(int vector) const {
    return vector == kVectors - 1 && kVectors > 1 ? columns - kLanes : vector * kLanes;
  }
};

template <int kLanes, int kMost, int kVectors = kMost, typename F>
EMBAG_INLINE auto WithVectors(int64_t vectors, F f) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return WithVectors<kLanes, kMost, kVectors - 1>(vectors, f);
  }
  return f(Tile<kLanes, kVectors, 2 * kVectors <= kMost>{});
}

// Calls f with the smallest tile that covers the width in as few passes as kMaxVectors allows.
template <typename Ts, int kMaxVectors, typename F>
EMBAG_INLINE auto WithTile(int64_t width, F f) {
  constexpr int kFull = kFullLanes<typename Ts::Sum>;
  constexpr int kMost = Ts::kRare ? 2 : kMaxVectors;
  return WithLanesOf<Ts>(width, [&](auto lanes) {
    constexpr int kLanes = decltype(lanes)::value;
    if constexpr (kLanes < kFull) {
      return f(Tile<kLanes, kLanes == 1 ? 1 : 2, !Ts::kRare>{});
    } else {
      const int64_t vectors = (width + kLanes - 1) / kLanes;
      const int64_t passes = (vectors + kMost - 1) / kMost;
      return WithVectors<kLanes, kMost>((vectors + passes - 1) / passes, f);
    }
  });
}

}  // namespace embag::EMBAG_ISA
