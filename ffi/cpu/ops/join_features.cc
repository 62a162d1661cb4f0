// Joins features into one batch. Each task takes a range of samples. The features' offsets tell it
// where its output starts, so tasks do not wait for each other.
#include <algorithm>
#include <cstring>
#include <vector>

#include "ffi/cpu/ops/offsets.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

// The features' arrays often lie a power of two apart, and would evict each other from the cache if
// they were read a bag at a time. So this many samples are first gathered, feature by feature.
constexpr int64_t kBlockSamples = 64;
// Bags are copied this many ids at a time, even past a bag's end where that is safe. A short bag
// then costs no mispredicted branch, and the next bag overwrites the excess.
constexpr int64_t kChunk = 8;

struct CheckedFeature : Feature {
  bool valid;
  const int32_t* offsets;

  int64_t Begin(int64_t sample) const { return offsets ? offsets[sample] : sample * bag_size; }
};

using Features = std::vector<CheckedFeature>;

Features Check(const FeatureJob& job) {
  const bool all_valid = job.shared_offsets && Summarize(job.source).valid;
  Features checked;
  for (int64_t i = 0; i < job.num_features; ++i) {
    Feature f = job.features[i];
    const bool valid =
        job.Fits(f) && (job.shared_offsets ? all_valid && job.BagsOf(f).End() <= f.num_ids
                                           : Summarize(job.BagsOf(f)).valid);
    if (!valid) f.bag_size = 1;
    checked.push_back({f, valid, valid ? job.BagsOf(f).offsets : nullptr});
  }
  return checked;
}

int64_t IdsBefore(const Features& features, int64_t sample) {
  int64_t count = 0;
  for (const CheckedFeature& f : features) count += f.Begin(sample) - f.Begin(0);
  return count;
}

// One block of samples, with its ids renumbered.
template <typename Bits, typename Weight>
class Block {
 public:
  explicit Block(const FeatureJob& job) : job_(job), bounds_(job.num_features * kBounds) {}

  void Gather(const Features& features, int64_t first, int64_t last) {
    const size_t room = IdsBefore(features, last) - IdsBefore(features, first) + kChunk;
    ids_.resize(std::max(ids_.size(), room));
    if (job_.out_weights) weights_.resize(ids_.size());
    int32_t *bounds = bounds_.data(), size = 0;
    for (const CheckedFeature f : features) {
      const int32_t begin = f.Begin(first), count = f.Begin(last) - begin;
      for (int64_t i = 0; i <= last - first; ++i) bounds[i] = f.Begin(first + i) - begin + size;
      f.valid ? Renumber(job_, f, f.first_id + int64_t{begin}, count, size) : MarkBad(count, size);
      bounds += kBounds;
      size += count;
    }
  }

  // Writes the block's bags in joined order from position `to` on, and returns where they end.
  // Nothing is written at or past `limit`, where the next task's output starts.
  int64_t Interleave(int64_t samples, int32_t* offsets, int64_t to, int64_t limit) const {
    const int64_t features = job_.num_features;
    auto* ids = static_cast<Bits*>(job_.out_ids);
    auto* weights = static_cast<Weight*>(job_.out_weights);
    for (int64_t sample = 0; sample < samples; ++sample) {
      const int32_t* bounds = &bounds_[sample];
      for (int64_t f = 0; f < features; ++f, bounds += kBounds) {
        const int64_t from = bounds[0], length = bounds[1] - from;
        const bool may_overshoot = to + length + kChunk <= limit;
        CopyBag(ids_.data() + from, length, may_overshoot, ids + to);
        if (weights) CopyBag(weights_.data() + from, length, may_overshoot, weights + to);
        *offsets++ = to;
        to += length;
      }
    }
    return to;
  }

 private:
  static constexpr int64_t kBounds = kBlockSamples + 1;

  void Renumber(const FeatureJob job, const Feature f, int64_t from, int64_t count, int64_t to) {
    const auto* ids = static_cast<const Bits*>(job.source.ids) + from;
    std::transform(ids, ids + count, &ids_[to], [=](Bits id) { return job.RowOf(f, id); });
    if (!job.out_weights) return;
    std::copy_n(static_cast<const Weight*>(job.weights) + from, count, &weights_[to]);
  }

  void MarkBad(int64_t count, int64_t to) {
    std::fill_n(&ids_[to], count, kBadId);
    if (job_.out_weights) std::fill_n(&weights_[to], count, 1);
  }

  template <typename T>
  EMBAG_INLINE static void CopyBag(const T* from, int64_t length, bool may_overshoot, T* to) {
    if (!may_overshoot || length > 2 * kChunk) return void(std::copy_n(from, length, to));
    std::memcpy(to, from, kChunk * sizeof(T));
    if (length > kChunk) std::memcpy(to + kChunk, from + kChunk, kChunk * sizeof(T));
  }

  const FeatureJob& job_;
  std::vector<int32_t> bounds_;  // for each feature, where its bags start in ids_ and weights_
  std::vector<Bits> ids_;
  std::vector<Weight> weights_;
};

template <typename Bits, typename Weight>
void JoinSamples(const FeatureJob& job, const Features& features, int64_t first, int64_t last) {
  Block<Bits, Weight> block(job);
  const int64_t limit = IdsBefore(features, last);
  for (int64_t to = IdsBefore(features, first); first < last; first += kBlockSamples) {
    const int64_t samples = std::min(kBlockSamples, last - first);
    block.Gather(features, first, first + samples);
    to = block.Interleave(samples, job.out_offsets + first * job.num_features, to, limit);
  }
}

template <typename Bits, typename Weight>
void Join(const FeatureJob& job, Threads& threads) {
  const Features features = Check(job);
  const int64_t samples = job.num_samples, bags = samples * job.num_features;
  int64_t total = IdsBefore(features, samples);
  if (total > job.capacity) {  // The features overlap. Offsets of -1 make the lookup give NaN.
    std::fill_n(job.out_offsets, bags + 1, -1);
    total = 0;
  } else {
    const int64_t bytes = bags * kOverheadBytes + total * kOverheadBytes / 8;
    ParallelRanges(threads, bytes, samples, [&](int64_t first, int64_t last) {
      JoinSamples<Bits, Weight>(job, features, first, last);
    });
    job.out_offsets[bags] = total;
  }
  std::fill_n(static_cast<Bits*>(job.out_ids) + total, job.capacity - total, kNoRow);
  if (!job.out_weights) return;
  std::fill_n(static_cast<Weight*>(job.out_weights) + total, job.capacity - total, 0);
}

}  // namespace

void JoinFeatures(const FeatureJob& job, Threads& threads) {
  const bool wide = job.weight_type == Float::kF64;
  if (job.source.wide_ids) {
    return (wide ? Join<uint64_t, double> : Join<uint64_t, float>)(job, threads);
  }
  (wide ? Join<uint32_t, double> : Join<uint32_t, float>)(job, threads);
}

}  // namespace embag
