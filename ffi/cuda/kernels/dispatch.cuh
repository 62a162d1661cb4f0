// Turns run-time types and alignments into template arguments, passed to a lambda as a tag.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "ffi/cuda/kernels/pack.cuh"

namespace embag::cuda {

// The types of a table's elements and of the sums, and how many columns a thread takes.
template <typename Element_, typename Sum_, int kLanes_>
struct Shape {
  using Element = Element_;
  using Sum = Sum_;
  static constexpr int kLanes = kLanes_;
  // Whether a thread's sums, or the arithmetic on them, take more registers than four float32s do.
  static constexpr bool kIsLarge = kLanes > 4 || sizeof(Sum) == 8;
};

// Returns the most columns, up to `lanes`, that a thread can load at once from all these matrices.
// The number must divide their widths and strides, and leave every load aligned. XLA may hand over
// a slice of a buffer, so the addresses count too.
inline int CommonLanes(std::initializer_list<DenseView> matrices, int lanes = kLoadBytes / 2) {
  for (const DenseView& matrix : matrices) {
    const auto fits = [&] {
      if (CodeBits(matrix.type)) return matrix.width % lanes == 0;
      const int64_t bytes = std::min<int64_t>(lanes * SizeOf(matrix.type), kLoadBytes);
      return (matrix.width | matrix.stride) % lanes == 0 &&
             (matrix.rows == 0 || reinterpret_cast<uintptr_t>(matrix.data) % bytes == 0);
    };
    while (lanes > 1 && matrix.width > 0 && !fits()) lanes /= 2;
  }
  return lanes;
}

// Views an optional int32 array with the shape of `like` as floats, for CommonLanes.
inline DenseView Int32sLike(const DenseView& like, const int32_t* data) {
  return {const_cast<int32_t*>(data), Float::kF32, data ? like.rows : 0, like.width};
}

// 16- and 32-bit tables are seldom summed in float64, so those kernels take one column a thread.
template <typename Element, typename Sum>
inline constexpr int kMostLanes =
    sizeof(Sum) == 8 && sizeof(Element) < 8 ? 1 : kLoadBytes / sizeof(Element);

template <typename Element, typename Sum, int N = kMostLanes<Element, Sum>, typename F>
void WithLanes(int lanes, F f) {
  if constexpr (N > 1) {
    if (lanes < N) return WithLanes<Element, Sum, N / 2>(lanes, f);
  }
  f(Shape<Element, Sum, N>{});
}

template <typename Element, typename F>
void WithSum(Float sum, int lanes, F f) {
  sum == Float::kF64 ? WithLanes<Element, double>(lanes, f) : WithLanes<Element, float>(lanes, f);
}

template <typename F>
void WithShape(Float element, Float sum, int lanes, F f) {
  switch (element) {
    case Float::kF16:
      return WithSum<Half>(sum, lanes, f);
    case Float::kBF16:
      return WithSum<BFloat16>(sum, lanes, f);
    case Float::kF32:
      return WithSum<float>(sum, lanes, f);
    default:
      return WithLanes<double, double>(lanes, f);
  }
}

// WithShape for a table that may be quantized.
template <typename F>
void WithTableShape(Float element, Float sum, int lanes, F f) {
  using Any = Codes<kAnyBits>;
  if (!CodeBits(element)) return WithShape(element, sum, lanes, f);
  if (sum == Float::kF64) return f(Shape<Any, double, 1>{});
  lanes < 4 ? f(Shape<Any, float, 1>{}) : f(Shape<Any, float, 4>{});
}

}  // namespace embag::cuda
