// What every back end's handlers need: lists of buffers, and errors in place of exceptions.
#pragma once

#include <new>
#include <stdexcept>
#include <string>

#include "ffi/common/buffers.h"
#include "xla/ffi/api/ffi.h"

namespace embag {

namespace ffi = xla::ffi;

template <typename T>
T ValueOf(ffi::ErrorOr<T> decoded) {
  if (decoded.has_error()) throw std::invalid_argument(decoded.error().message());
  return decoded.value();
}

inline Buffers BuffersOf(ffi::RemainingArgs args) {
  Buffers buffers;
  for (size_t i = 0; i < args.size(); ++i) buffers.push_back(ValueOf(args.get<Buffer>(i)));
  return buffers;
}

inline Buffers BuffersOf(ffi::RemainingRets rets) {
  Buffers buffers;
  for (size_t i = 0; i < rets.size(); ++i) buffers.push_back(*ValueOf(rets.get<Buffer>(i)));
  return buffers;
}

// Scratch is a last result that nothing reads, so XLA allocates it and counts it as temporary.
inline Buffer PopScratch(Buffers& results) {
  Require(!results.empty(), "the results", "end with a scratch buffer");
  const Buffer scratch = results.back();
  results.pop_back();
  return scratch;
}

// An exception that reached XLA would end the process.
template <typename F>
ffi::Error WithoutExceptions(F operation) {
  try {
    operation();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_embag: ") + error.what());
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jax_embag: out of host memory"};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_embag: ") + error.what());
  }
}

}  // namespace embag
