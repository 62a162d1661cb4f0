#include "ffi/cpu/kernels/store.h"

#include "ffi/cpu/kernels/dispatch.h"

namespace embag::EMBAG_ISA {
namespace {

template <typename T>
void NarrowAll(const float* values, int64_t count, T* to) {
  WithLanes<kFullLanes<float>>(count, [=](auto lanes) {
    constexpr int N = decltype(lanes)::value;
    for (int64_t i = 0; i < count - N; i += N) Narrow<N>(Load<float, N>(values + i), to + i);
    Narrow<N>(Load<float, N>(values + count - N), to + count - N);
  });
}

// Rounds towards zero, and sets the last bit if that lost anything. Rounding the result to a 16-bit
// type gives the same as rounding the double to it directly.
float RoundToOdd(double value) {
  const float nearest = static_cast<float>(value);
  if (nearest == value) return nearest;
  const bool overshot = __builtin_fabs(nearest) > __builtin_fabs(value);
  return BitCast<float>((BitCast<uint32_t>(nearest) - overshot) | 1);
}

}  // namespace

void StoreAs(const float* values, int64_t count, Float type, void* to) {
  if (type == Float::kF16) {
    NarrowAll(values, count, static_cast<Half*>(to));
  } else {
    NarrowAll(values, count, static_cast<BFloat16*>(to));
  }
}

void StoreAs(const double* values, int64_t count, Float type, void* to) {
  for (int64_t i = 0; i < count; ++i) {
    if (type == Float::kF32) {
      static_cast<float*>(to)[i] = static_cast<float>(values[i]);
    } else {
      const float value = RoundToOdd(values[i]);
      StoreAs(&value, 1, type, static_cast<uint16_t*>(to) + i);
    }
  }
}

}  // namespace embag::EMBAG_ISA
