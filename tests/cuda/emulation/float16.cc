#include "tests/cuda/emulation/float16.h"

#include "ffi/cpu/kernels/store.h"

namespace emulation {

float Widen(embag::Half value) { return embag::generic::Widen<1>(&value)[0]; }
float Widen(embag::BFloat16 value) { return embag::generic::Widen<1>(&value)[0]; }

uint16_t Narrow(double value, embag::Float type) {
  uint16_t bits;
  embag::generic::StoreAs(&value, 1, type, &bits);
  return bits;
}

}  // namespace emulation
