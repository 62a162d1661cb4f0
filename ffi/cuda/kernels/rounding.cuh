// Stochastic rounding to the 16-bit types.
#pragma once

#include "ffi/cuda/kernels/pack.cuh"

namespace embag::cuda {

// One of the two neighbours of old + step, so that the expected value is that sum.
template <typename Element>
EMBAG_DEVICE Element RoundUnbiased(float old, float step, uint32_t noise) {
  const Element nearest = Convert<Element>(old + step);
  const float rounded = Convert<float>(nearest);
  // In this order the error keeps a step that is too small to change even a float32 sum.
  const float error = (old - rounded) + step;
  const bool towards_zero = std::signbit(error) != std::signbit(rounded);
  const Element other{static_cast<uint16_t>(nearest.bits + (towards_zero ? -1 : 1))};
  const float uniform = (static_cast<float>(noise >> 1) + 0.5f) * 0x1p-31f;
  return uniform < std::abs(error) / std::abs(Convert<float>(other) - rounded) ? other : nearest;
}

}  // namespace embag::cuda
