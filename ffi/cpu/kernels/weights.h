// Per-id weights that may be absent.
#pragma once

#include <cstdint>

#include "ffi/common/types.h"

namespace embag::EMBAG_ISA {

// Absent weights read as ones, without a branch: a mask of 0 sends every read to the constant 1.
template <typename Sum>
class Weights {
 public:
  EMBAG_INLINE explicit Weights(const void* weights)
      : values_(weights ? static_cast<const Sum*>(weights) : &kOne), mask_(weights ? -1 : 0) {}
  EMBAG_INLINE Sum operator[](int64_t position) const { return values_[position & mask_]; }

 private:
  static constexpr Sum kOne = 1;
  const Sum* values_;
  int64_t mask_;
};

}  // namespace embag::EMBAG_ISA
