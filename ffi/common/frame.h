// What every handler starts from: its operands, results and attributes, and a guard that turns
// exceptions into XLA's errors.
#pragma once

#include <array>
#include <new>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>

#include "ffi/common/buffers.h"
#include "xla/ffi/api/ffi.h"

namespace embag {

namespace ffi = xla::ffi;

// `count` operands, from number `first` on, are changed in place, and become the first results.
struct InPlace {
  size_t first = 0;
  size_t count = 0;
};

class Frame {
 public:
  Frame(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes)
      : attributes_(attributes) {
    in.reserve(args.size());
    out.reserve(rets.size());
    for (size_t i = 0; i < args.size(); ++i) in.push_back(ValueOf(args.get<Buffer>(i)));
    for (size_t i = 0; i < rets.size(); ++i) out.push_back(*ValueOf(rets.get<Buffer>(i)));
  }

  // Removes and returns the last result, which is scratch. Nothing reads that result, so XLA counts
  // it as temporary memory.
  Buffer PopScratch() {
    Require(!out.empty() && out.back().element_type() == DataType::U8, "the results",
            "end with a scratch buffer of uint8");
    const Buffer scratch = out.back();
    out.pop_back();
    return scratch;
  }

  // N operands from `first` on, or the first N results, for naming: `auto [ids, table] =
  // f.Operands<2>();`.
  template <size_t N>
  std::array<Buffer, N> Operands(size_t first = 0) const {
    return Take(in, first, std::make_index_sequence<N>{});
  }
  template <size_t N>
  std::array<Buffer, N> Results() const {
    return Take(out, 0, std::make_index_sequence<N>{});
  }

  // Checks the numbers of operands and results, and that exactly the `in_place` operands share
  // memory with results. Any other alias could overwrite offsets after they had been checked.
  void Check(size_t operands, size_t results, InPlace in_place = {}) const {
    Require(in.size() == operands && out.size() == results, "the call",
            "have as many operands and results as its kernel");
    for (size_t r = 0; r < results; ++r) {
      for (size_t o = 0; o < operands; ++o) {
        const bool shared = in[o].untyped_data() == out[r].untyped_data();
        if (r < in_place.count && o == in_place.first + r) {
          Require(in[o].element_type() == out[r].element_type() && Size(in[o]) == Size(out[r]) &&
                      (shared || Size(out[r]) == 0),
                  "a table that is changed in place", "alias its result");
        } else {
          Require(!shared || Size(in[o]) == 0 || Size(out[r]) == 0, "a result",
                  "not alias an operand that the kernel only reads");
        }
      }
    }
  }

  template <size_t kOperands, size_t kResults>
  auto Expect(InPlace in_place = {}) const {
    Check(kOperands, kResults, in_place);
    return std::tuple_cat(Operands<kOperands>(), Results<kResults>());
  }

  template <typename T>
  T Attribute(const char* name) const {
    ffi::ErrorOr<T> value = attributes_.get<T>(name);
    Require(value.has_value(), name, "be given, with its kernel's type");
    return *value;
  }

  Buffers in;
  Buffers out;

 private:
  template <size_t... kIndices>
  static std::array<Buffer, sizeof...(kIndices)> Take(const Buffers& all, size_t first,
                                                      std::index_sequence<kIndices...>) {
    Require(all.size() >= first + sizeof...(kIndices), "the call",
            "have as many operands and results as its kernel");
    return {all[first + kIndices]...};
  }

  template <typename T>
  static T ValueOf(ffi::ErrorOr<T> decoded) {
    if (decoded.has_error()) throw std::invalid_argument(decoded.error().message());
    return decoded.value();
  }

  ffi::Dictionary attributes_;
};

// An exception that reached XLA would end the process.
template <typename F>
ffi::Error WithoutExceptions(F operation) try {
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
} catch (const std::bad_alloc&) {
  return {ffi::ErrorCode::kResourceExhausted, "out of memory"};  // too short to allocate
}

}  // namespace embag
