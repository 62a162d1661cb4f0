// Joins the bags of several features into one batch of bags in a stack of tables.
#pragma once

#include <cstdint>

#include "ffi/common/types.h"

namespace embag {

// The joined bags hold one of these in place of an id that names no row of its feature's table.
inline constexpr int32_t kNoRow = -1;  // The joined bags use it as their padding id.
inline constexpr int32_t kBadId = -2;

// Where one feature's ids and offsets lie, and where its table lies in the stack. Python sends a
// row of these fields for each feature: see `Feature` in jax_embag/_primitives/join_features.py.
struct Feature {
  static constexpr uint32_t kNone = UINT32_MAX;

  uint32_t first_id;
  uint32_t num_ids;
  uint32_t first_offset;
  uint32_t bag_size;  // kNone if it has offsets
  uint32_t first_row;
  uint32_t height;
  uint32_t padding;  // or kNone
};

// The joined bags go sample by sample: bag s * num_features + f is feature f's bag for sample s. A
// feature with bad offsets gets one bad id in each bag, so its lookup gives NaN. A Feature's fields
// are operand values, and so are checked before they are used as indices.
struct FeatureJob {
  BagCSR source;                  // the ids and offsets of all the features, end to end
  bool shared_offsets = false;    // whether those form one batch, or each feature's start at 0
  const void* weights = nullptr;  // or null
  Float weight_type = Float::kF32;
  const Feature* features = nullptr;
  int64_t num_features = 0;
  int64_t num_samples = 0;
  bool nan_on_bad_id = false;

  int64_t capacity = 0;
  void* out_ids = nullptr;  // of the source's type, and kNoRow past the closing offset
  int32_t* out_offsets = nullptr;
  void* out_weights = nullptr;

  // Whether the feature's ids and offsets lie inside the source's.
  EMBAG_INLINE bool Fits(const Feature& f) const {
    const bool has_bags = f.bag_size == Feature::kNone
                              ? source.offsets && f.first_offset + num_samples <= source.num_bags
                              : f.bag_size * num_samples <= f.num_ids;
    return has_bags && int64_t{f.first_id} + f.num_ids <= source.num_ids;
  }

  // The bags of a feature that Fits, without their ids. Positions count from its first_id.
  EMBAG_INLINE BagCSR BagsOf(const Feature& f) const {
    BagCSR bags;
    bags.num_ids = f.num_ids;
    bags.num_bags = num_samples;
    bags.offsets = f.bag_size == Feature::kNone ? source.offsets + f.first_offset : nullptr;
    bags.bag_size = f.bag_size;
    return bags;
  }

  // The row of the stack that a feature's id names. Bits is the unsigned type of the ids.
  template <typename Bits>
  EMBAG_INLINE Bits RowOf(const Feature& f, Bits id) const {
    const Bits outside = nan_on_bad_id ? kBadId : kNoRow;
    return id >= f.height ? outside : id == f.padding ? Bits(kNoRow) : id + f.first_row;
  }
};

}  // namespace embag
