// Adds cotangents to the rows that their ids name, in the order of the ids.
#include "ffi/cpu/kernels/column_loops.h"
#include "ffi/cpu/kernels/dispatch.h"
#include "ffi/cpu/kernels/kernels.h"
#include "ffi/cpu/kernels/prefetch.h"
#include "ffi/cpu/kernels/weights.h"

namespace embag::EMBAG_ISA {
namespace {

// An addition to a row must wait until the previous addition to that row is stored. So this many
// consecutive equal ids are added in one step, and a popular id is no slower than varied ones.
constexpr int kRepeats = 8;

template <typename Ts>
struct Term {
  const typename Ts::Element* cotangent;
  typename Ts::Sum factor;
};

template <int N, typename Ts, int kTerms>
EMBAG_INLINE void AddVector(typename Ts::Sum* row, const Term<Ts> (&terms)[kTerms],
                            int64_t column) {
  using Sum = typename Ts::Sum;
  auto sum = terms[0].factor * Load<Sum, N>(terms[0].cotangent + column);
  EMBAG_UNROLL for (int i = 1; i < kTerms; ++i) {
    sum += terms[i].factor * Load<Sum, N>(terms[i].cotangent + column);
  }
  StoreBytes(Load<Sum, N>(row + column) + sum, row + column);
}

// Unlike a Tile, this covers no column twice: overlapping stores would stall the row's next load.
template <int N, typename Terms, typename Sum>
EMBAG_INLINE void AddRow(Sum* row, const Terms& terms, int64_t width) {
  AddVector<N>(row, terms, 0);
  if (width == N) return;
  for (int64_t column = N; column + N <= width; column += N) AddVector<N>(row, terms, column);
  if (width % N == 0) return;
  ForRemainders<N / 2>(width, [&](auto lanes, int64_t column)
                                  EMBAG_INLINE_LAMBDA { AddVector<lanes>(row, terms, column); });
}

// Gives each position's term, for rising positions. kSingleIds is for unweighted bags of one id.
template <typename Ts, bool kSingleIds>
class Cursor {
  using Sum = typename Ts::Sum;
  using Element = typename Ts::Element;

 public:
  EMBAG_INLINE Cursor(const GradientJob& job, int64_t bag)
      : job_(job), weights_(job.weights), bag_(bag - 1) {}

  // The term has no cotangent if its bag's divisor is zero.
  EMBAG_INLINE Term<Ts> At(int64_t position) {
    if constexpr (kSingleIds) return {Cotangent(position), 1};
    if (position >= bag_end_) {
      do bag_end_ = job_.bags.Begin(++bag_ + 1);
      while (position >= bag_end_);
      if (job_.divisors) divisor_ = static_cast<const Sum*>(job_.divisors)[bag_];
      cotangent_ = divisor_ == 0 ? nullptr : Cotangent(bag_);
    }
    return {cotangent_, job_.divisors ? weights_[position] / divisor_ : weights_[position]};
  }

 private:
  EMBAG_INLINE const Element* Cotangent(int64_t bag) const {
    return static_cast<const Element*>(job_.cotangent.data) + bag * job_.cotangent.stride;
  }

  const GradientJob& job_;
  const Weights<Sum> weights_;
  int64_t bag_;
  int64_t bag_end_ = 0;
  Sum divisor_ = 1;
  const Element* cotangent_ = nullptr;
};

template <typename Id>
EMBAG_INLINE bool StartsRepeats(const Id* ids) {
  Id differences = 0;
  EMBAG_UNROLL for (int i = 1; i < kRepeats; ++i) differences |= ids[i] ^ ids[0];
  return differences == 0;
}

template <typename Ts, int N, bool kSingleIds>
void Scatter(const GradientJob job, int64_t bag, int64_t position, int64_t end) {
  const auto* ids = static_cast<const typename Ts::Id*>(job.bags.ids);
  auto* out = static_cast<typename Ts::Sum*>(job.out.data);
  const int64_t width = job.out.width;
  const Prefetcher<typename Ts::Id> prefetcher(ids, job.out, position, end, job.out.RowBytes());
  Cursor<Ts, kSingleIds> cursor(job, bag);

  const auto add = [&](int64_t id, Term<Ts> term) EMBAG_INLINE_LAMBDA {
    const Term<Ts> terms[] = {term};
    if (job.bags.IsValid(id) && (kSingleIds || term.cotangent))
      AddRow<N>(out + id * width, terms, width);
  };
  while (position < end) {
    if (position + kRepeats > end || !StartsRepeats(ids + position)) {
      for (const int64_t stop = position + kRepeats < end ? position + kRepeats : end;
           position < stop; ++position) {
        prefetcher.Fetch(position, 0);
        add(ids[position], cursor.At(position));
      }
      continue;
    }
    const int64_t id = ids[position];
    if (job.bags.IsValid(id)) {
      Term<Ts> run[kRepeats];
      bool all_have_cotangents = true;
      EMBAG_UNROLL for (int i = 0; i < kRepeats; ++i) {
        run[i] = cursor.At(position + i);
        all_have_cotangents &= kSingleIds || run[i].cotangent;
      }
      if (all_have_cotangents) {
        AddRow<N>(out + id * width, run, width);
      } else {
        for (const Term<Ts>& term : run) add(id, term);
      }
    }
    position += kRepeats;
  }
}

}  // namespace

void ScatterRows(const GradientJob& job, int64_t bag, int64_t begin, int64_t end) {
  const bool single = !job.bags.offsets && job.bags.bag_size == 1 && !job.weights && !job.divisors;
  WithTypes(job.cotangent.type, job.accumulation_type, job.bags, [&](auto types) {
    using Ts = decltype(types);
    WithLanesOf<Ts>(job.out.width, [&](auto lanes) {
      constexpr int N = decltype(lanes)::value;
      (single ? Scatter<Ts, N, !Ts::kRare> : Scatter<Ts, N, false>)(job, bag, begin, end);
    });
  });
}

}  // namespace embag::EMBAG_ISA
