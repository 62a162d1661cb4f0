// The forward pass: each bag's sum or maximum of rows.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <vector>

#include "ffi/cpu/huge_pages.h"
#include "ffi/cpu/isa.h"
#include "ffi/cpu/ops/offsets.h"
#include "ffi/cpu/ops/ops.h"

namespace embag {
namespace {

// All bits set is a NaN in each float type.
void FillNaN(void* data, int64_t bytes) { std::memset(data, 0xff, bytes); }

char* RowOfBag(const PoolJob& job, int64_t bag) {
  return job.out.Row(job.out_rows ? job.out_rows[bag] : bag);
}

// Returns a job whose only bag is the ids at positions [span[0], span[1]).
PoolJob OneBag(PoolJob job, const int32_t* span) {
  job.bags.offsets = span;
  job.bags.num_bags = 1;
  job.out_rows = nullptr;
  return job;
}

// Handles the bags of more than kPieceIds ids. Each piece of such a bag is pooled by a separate
// task into a partial row, and Combine then pools each bag's partial rows.
class LongBags {
 public:
  LongBags(const PoolJob& job, PoolKernel* kernel, bool is_max, int64_t longest)
      : job_(job), kernel_(kernel) {
    if (longest <= kPieceIds) return;
    for (int64_t bag = 0; bag < job.bags.num_bags; ++bag) {
      const int64_t begin = job.bags.Begin(bag), end = job.bags.Begin(bag + 1);
      if (end - begin <= kPieceIds) continue;
      bags_.push_back(bag);
      first_piece_.push_back(NumPieces());
      for (int64_t at = begin; at < end; at += kPieceIds) {
        piece_ids_.push_back(NumPieces());
        spans_.push_back(at);
        spans_.push_back(std::min(at + kPieceIds, end));
      }
    }
    first_piece_.push_back(NumPieces());
    partials_ = {nullptr, job.accumulation_type, NumPieces(), job.out.width};
    storage_.reset(new char[partials_.Bytes()]);
    partials_.data = storage_.get();
    if (is_max) argmax_.reset(new int32_t[NumPieces() * job.out.width]);
  }

  const std::vector<int64_t>& bags() const { return bags_; }
  int64_t NumPieces() const { return piece_ids_.size(); }

  // Returns whether the piece holds a bad id.
  bool PoolPiece(int64_t piece) {
    PoolJob job = OneBag(job_, &spans_[2 * piece]);
    job.divisors = nullptr;
    job.out = {partials_.Row(piece), partials_.type, 1, partials_.width};
    if (argmax_) job.out_argmax = &argmax_[piece * partials_.width];
    const bool bad = kernel_(job, 0, 1);
    // A piece in which no id is valid gives zeros, which must not win the maximum.
    if (argmax_ && job.out_argmax[0] < 0) piece_ids_[piece] = -1;
    return bad;
  }

  void Combine(Threads& threads) {
    ParallelFor(threads, partials_.Bytes(), bags_.size(), [this](int64_t i) { CombineBag(i); });
  }

 private:
  void CombineBag(int64_t i) {
    const int64_t bag = bags_[i], width = partials_.width;
    PoolJob job;
    job.bags.ids = piece_ids_.data();
    job.bags.num_ids = job.bags.num_rows = NumPieces();
    job.table = partials_;
    job.accumulation_type = partials_.type;
    job.out = {RowOfBag(job_, bag), job_.out.type, 1, width};
    if (job_.divisors) {
      job.divisors = static_cast<const char*>(job_.divisors) + bag * SizeOf(job.accumulation_type);
    }
    if (job_.out_argmax) job.out_argmax = job_.out_argmax + bag * width;
    kernel_(OneBag(job, &first_piece_[i]), 0, 1);

    // So far the argmax names a piece. Replace it with the position that won inside that piece.
    for (int64_t column = 0; job.out_argmax && column < width; ++column) {
      const int64_t piece = job.out_argmax[column];
      if (piece < 0) continue;
      job.out_argmax[column] =
          piece * kPieceIds + argmax_[(first_piece_[i] + piece) * width + column];
    }
  }

  const PoolJob& job_;
  PoolKernel* kernel_;
  std::vector<int64_t> bags_;
  std::vector<int32_t> first_piece_;  // for each long bag, and then the number of pieces
  std::vector<int32_t> spans_;        // for each piece, where its ids begin and where they end
  std::vector<int32_t> piece_ids_;    // each piece's row of partials_, or -1 to skip it
  DenseView partials_;                // a row per piece
  std::unique_ptr<char[]> storage_;
  std::unique_ptr<int32_t[]> argmax_;
};

// The kernels only flag a bad id. This slower pass finds the bags that hold one.
void FillBadBagsWithNaN(const PoolJob& job) {
  for (int64_t bag = 0; bag < job.bags.num_bags; ++bag) {
    for (int64_t i = job.bags.Begin(bag); i < job.bags.Begin(bag + 1); ++i) {
      if (!job.bags.IsBad(job.bags.Id(i))) continue;
      FillNaN(RowOfBag(job, bag), job.out.RowBytes());
      break;
    }
  }
}

void Pool(const PoolJob& job, bool is_max, OffsetSummary offsets, Threads& threads) {
  const BagCSR& bags = job.bags;
  if (bags.num_bags == 0 || job.out.width == 0) return;
  if (!offsets.valid) {
    for (int64_t bag = 0; bag < bags.num_bags; ++bag) {
      FillNaN(RowOfBag(job, bag), job.out.RowBytes());
    }
    if (job.out_argmax) std::fill_n(job.out_argmax, job.out.rows * job.out.width, -1);
    return;
  }
  if (!job.out_rows && job.out.stride == job.out.width)
    AdviseHugePages(job.out.data, job.out.Bytes());

  const Kernels& kernels = ActiveKernels();
  PoolKernel* kernel = is_max ? kernels.max : job.OnlyCopies() ? kernels.copy : kernels.sum;
  LongBags long_bags(job, kernel, is_max, offsets.longest);

  // Each task takes a range of bags. An id and a bag each cost one unit, and all ranges cost alike.
  const int64_t cost = bags.End() - bags.Begin(0) + bags.num_bags;
  const int64_t bytes = cost * BytesPerRead(job.table);
  const int64_t ranges = TaskCount(threads, bytes);
  const auto range_start = [&](int64_t range) {
    const int64_t start = bags.Begin(0) + cost * range / ranges;
    return FirstOf(bags.num_bags, [&](int64_t bag) { return bags.Begin(bag) + bag >= start; });
  };
  const auto pool_range = [&](int64_t range) {
    int64_t first = range_start(range);
    const int64_t last = range_start(range + 1);
    bool bad = false;
    // Pool the stretches between the range's long bags.
    auto skip = std::lower_bound(long_bags.bags().begin(), long_bags.bags().end(), first);
    for (; skip != long_bags.bags().end() && *skip < last; first = *skip++ + 1) {
      bad |= kernel(job, first, *skip);
    }
    return kernel(job, first, last) || bad;
  };

  std::atomic<bool> bad{false};
  ParallelFor(threads, bytes, ranges + long_bags.NumPieces(), [&](int64_t task) {
    if (task < ranges ? pool_range(task) : long_bags.PoolPiece(task - ranges)) bad = true;
  });
  long_bags.Combine(threads);
  if (bad && job.nan_on_bad_id) FillBadBagsWithNaN(job);
}

}  // namespace

void PoolSum(const PoolJob& job, Threads& threads) {
  Pool(job, false, Summarize(job.bags), threads);
}

void PoolSumUnchecked(const PoolJob& job, Threads& threads) {
  Pool(job, false, {true, Summarize(job.bags).longest}, threads);
}

void PoolMax(const PoolJob& job, Threads& threads) {
  Pool(job, true, Summarize(job.bags), threads);
}

}  // namespace embag
