// Gives the CPU's handlers XLA's threads.
#pragma once

#include <utility>

#include "ffi/common/binding.h"
#include "ffi/cpu/parallel.h"

namespace embag {

using Result = ffi::Result<Buffer>;

class XlaThreads final : public Threads {
 public:
  explicit XlaThreads(ffi::ThreadPool& pool) : pool_(pool) {}
  int64_t Count() const override { return pool_.num_threads(); }
  void Schedule(std::function<void()> work) override { pool_.Schedule(std::move(work)); }

 private:
  ffi::ThreadPool& pool_;
};

template <typename F>
ffi::Error Guard(ffi::ThreadPool& pool, F operation) {
  XlaThreads threads(pool);
  return WithoutExceptions([&] { operation(threads); });
}

template <auto kOperation>
struct Guarded {
  template <typename... Rest>
  ffi::Error operator()(ffi::ThreadPool pool, Rest... rest) const {
    return Guard(pool, [&](Threads& threads) { kOperation(threads, rest...); });
  }
};

inline auto Bind() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

}  // namespace embag
