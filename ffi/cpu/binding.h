// What every handler needs: XLA's threads, and errors in place of exceptions.
#pragma once

#include <new>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "ffi/common/buffers.h"
#include "ffi/cpu/parallel.h"
#include "xla/ffi/api/ffi.h"

namespace embag {

namespace ffi = xla::ffi;
using Result = ffi::Result<Buffer>;

class XlaThreads final : public Threads {
 public:
  explicit XlaThreads(ffi::ThreadPool& pool) : pool_(pool) {}
  int64_t Count() const override { return pool_.num_threads(); }
  void Schedule(std::function<void()> work) override { pool_.Schedule(std::move(work)); }

 private:
  ffi::ThreadPool& pool_;
};

template <typename T>
T ValueOf(ffi::ErrorOr<T> decoded) {
  if (decoded.has_error()) throw std::invalid_argument(decoded.error().message());
  return decoded.value();
}

inline std::vector<Buffer> BuffersOf(ffi::RemainingArgs args) {
  std::vector<Buffer> buffers;
  for (size_t i = 0; i < args.size(); ++i) buffers.push_back(ValueOf(args.get<Buffer>(i)));
  return buffers;
}

inline std::vector<Buffer> BuffersOf(ffi::RemainingRets rets) {
  std::vector<Buffer> buffers;
  for (size_t i = 0; i < rets.size(); ++i) buffers.push_back(*ValueOf(rets.get<Buffer>(i)));
  return buffers;
}

// An exception that reached XLA would end the process.
template <typename F>
ffi::Error Guard(ffi::ThreadPool& pool, F operation) {
  try {
    XlaThreads threads(pool);
    operation(threads);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_embag: ") + error.what());
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jax_embag: out of memory for partial sums"};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_embag: ") + error.what());
  }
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
