// Joins features into one batch, in three steps: check their offsets, sum the bags' lengths into
// the joined offsets, and move each id.
#include "ffi/cuda/ops/offsets.cuh"
#include "ffi/cuda/ops/ops.h"
#include "ffi/cuda/ops/sort.cuh"

namespace embag::cuda {
namespace {

// Flags of bad offsets: one for each feature, or one for all if they share their offsets.
struct Faults {
  int32_t* flags;
  int64_t stride;

  EMBAG_DEVICE bool Has(const FeatureJob& job, int64_t feature) const {
    return flags[feature * stride] || !job.Fits(job.features[feature]);
  }
};

Faults FindFaults(const FeatureJob job, Call& call) {
  const Faults faults{call.Take<int32_t>(job.num_features), !job.shared_offsets};
  call.Clear(faults.flags, job.num_features * sizeof(int32_t));
  const int64_t each = job.shared_offsets ? job.source.num_bags + 1 : job.num_samples + 1;
  ForEach(call, job.shared_offsets ? each : each * job.num_features, [=] __device__(int64_t i) {
    const Feature& f = job.features[i / each];
    if (!job.shared_offsets && !job.Fits(f)) return;
    if (IsBadOffset(job.shared_offsets ? job.source : job.BagsOf(f), i % each)) {
      atomicOr(faults.flags + i / each, 1);
    }
  });
  return faults;
}

void WriteOffsets(const FeatureJob job, const Faults faults, Call& call) {
  const int64_t count = job.num_samples * job.num_features + 1;
  ForEach(call, count, [=] __device__(int64_t i) {
    int32_t length = 0;  // of the bag that ends at this offset
    if (i > 0) {
      const int64_t sample = (i - 1) / job.num_features, feature = (i - 1) % job.num_features;
      length = 1;
      if (!faults.Has(job, feature)) {
        const BagCSR bags = job.BagsOf(job.features[feature]);
        length = bags.Begin(sample + 1) - bags.Begin(sample);
      }
    }
    job.out_offsets[i] = length;
  });
  RunningSum(job.out_offsets, count, call);
}

template <typename Bits, typename Weight>
void MoveIds(const FeatureJob job, const Faults faults, Call& call) {
  const Segments joined{job.num_samples * job.num_features, job.capacity, job.out_offsets};
  ForEach(call, job.capacity, [=] __device__(int64_t to) {
    const int64_t bag = joined.At(to), feature = bag % job.num_features;
    Bits row = static_cast<Bits>(bag < joined.count ? kBadId : kNoRow);
    Weight weight = bag < joined.count;
    if (bag < joined.count && !faults.Has(job, feature)) {
      const Feature& f = job.features[feature];
      const int64_t from =
          f.first_id + job.BagsOf(f).Begin(bag / job.num_features) + to - joined.Start(bag);
      if (0 <= from && from < job.source.num_ids) {
        row = job.RowOf(f, static_cast<const Bits*>(job.source.ids)[from]);
        if (job.weights) weight = static_cast<const Weight*>(job.weights)[from];
      }
    }
    static_cast<Bits*>(job.out_ids)[to] = row;
    if (job.out_weights) static_cast<Weight*>(job.out_weights)[to] = weight;
  });
}

}  // namespace

void JoinFeatures(const FeatureJob& job, Call& call) {
  const Faults faults = FindFaults(job, call);
  WriteOffsets(job, faults, call);
  const bool wide = job.weight_type == Float::kF64;
  if (job.source.wide_ids) {
    return (wide ? MoveIds<uint64_t, double> : MoveIds<uint64_t, float>)(job, faults, call);
  }
  (wide ? MoveIds<uint32_t, double> : MoveIds<uint32_t, float>)(job, faults, call);
}

}  // namespace embag::cuda
