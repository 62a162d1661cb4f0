// _hosting: lets XLA's CPU back end call a CUDA handler.
//
// Each buffer is copied to an allocation of its own exact size, so that AddressSanitizer sees its
// bounds. Results start as garbage. The copies are poisoned until the handler has returned.
#include <cuda_runtime_api.h>
#include <nanobind/nanobind.h>
#include <sanitizer/asan_interface.h>

#include <array>
#include <cfenv>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <utility>

#include "tests/cuda/emulation/grid.h"
#include "xla/ffi/api/ffi.h"

namespace emulation {
namespace {

std::mutex device;
CUstream_st stream;
bool misaligned = false;  // whether a buffer is aligned only as one of its elements is

class DeviceCopy {
 public:
  DeviceCopy(void* host, size_t bytes, size_t element_bytes, bool is_operand)
      : host_(host), bytes_(bytes), is_result_(!is_operand) {
    const size_t lead = misaligned ? element_bytes : 0;
    if (posix_memalign(&allocation_, 256, lead + bytes)) Fail("out of memory");
    data_ = static_cast<char*>(allocation_) + lead;
    is_operand ? std::memcpy(data_, host, bytes) : std::memset(data_, kGarbage, bytes);
    __asan_poison_memory_region(data_, bytes_);
  }
  DeviceCopy(const DeviceCopy&) = delete;
  ~DeviceCopy() { std::free(allocation_); }

  void* data() const { return data_; }
  bool Holds(void* host, size_t bytes) const { return host == host_ && bytes == bytes_; }
  void MarkAsResult() { is_result_ = true; }
  void Open() const { __asan_unpoison_memory_region(data_, bytes_); }
  void CopyBack() const {
    if (is_result_) {
      std::memcpy(host_, data_, bytes_);
    } else if (std::memcmp(host_, data_, bytes_) != 0) {
      Fail("a kernel changed an operand that no result aliases");
    }
  }

 private:
  void* host_;
  size_t bytes_;
  bool is_result_;
  void* allocation_;
  char* data_;
};

struct DeviceMemory {
  std::deque<DeviceCopy> copies;
  std::deque<XLA_FFI_Buffer> buffers;

  std::vector<void*> Place(void** originals, int64_t count, bool are_operands) {
    std::vector<void*> placed;
    for (int64_t i = 0; i < count; ++i) {
      auto& buffer = buffers.emplace_back(*static_cast<XLA_FFI_Buffer*>(originals[i]));
      const xla::ffi::AnyBuffer view(&buffer);
      buffer.data = view.size_bytes() == 0 ? nullptr : CopyOf(view, are_operands).data();
      placed.push_back(&buffer);
    }
    return placed;
  }

  DeviceCopy& CopyOf(xla::ffi::AnyBuffer view, bool is_operand) {
    for (DeviceCopy& copy : copies) {
      if (!copy.Holds(view.untyped_data(), view.size_bytes())) continue;
      if (!is_operand) copy.MarkAsResult();
      return copy;
    }
    return copies.emplace_back(view.untyped_data(), view.size_bytes(),
                               xla::ffi::ByteWidth(view.element_type()), is_operand);
  }
};

// A GPU keeps the subnormal numbers that XLA's CPU threads flush.
void RunStream() {
  std::fenv_t environment;
  std::fegetenv(&environment);
  std::fesetenv(FE_DFL_ENV);
  for (const auto& work : stream.work) work();
  std::fesetenv(&environment);
}

XLA_FFI_Error* Host(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* original) {
  if (original->extension_start) return handler(original);  // XLA only asks for the metadata.
  const std::lock_guard<std::mutex> lock(device);
  DeviceMemory memory;
  auto operands = memory.Place(original->args.args, original->args.size, true);
  auto results = memory.Place(original->rets.rets, original->rets.size, false);
  XLA_FFI_Api api = *original->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = &stream;
    return nullptr;
  };
  XLA_FFI_CallFrame frame = *original;
  frame.api = &api;
  frame.args.args = operands.data();
  frame.rets.rets = results.data();

  stream.work.clear();
  XLA_FFI_Error* error = handler(&frame);
  for (const DeviceCopy& copy : memory.copies) copy.Open();
  RunStream();
  for (const DeviceCopy& copy : memory.copies) copy.CopyBack();
  return error;
}

// A handler is a plain function pointer with no state, so each hosted one needs a separate wrapper.
constexpr size_t kSlots = 64;
XLA_FFI_Handler* hosted[kSlots];
size_t slots_used = 0;

template <size_t... kSlot>
std::array<XLA_FFI_Handler*, kSlots> Hosts(std::index_sequence<kSlot...>) {
  return {+[](XLA_FFI_CallFrame* frame) { return Host(hosted[kSlot], frame); }...};
}

}  // namespace
}  // namespace emulation

NB_MODULE(_hosting, module) {
  using namespace emulation;
  module.def("host", [](nanobind::capsule handler) {
    XLA_FFI_Handler* host = Hosts(std::make_index_sequence<kSlots>{}).at(slots_used);
    hosted[slots_used++] = reinterpret_cast<XLA_FFI_Handler*>(handler.data());
    return nanobind::capsule(reinterpret_cast<void*>(host));
  });
  module.def("take_launch_count", [] {
    const std::lock_guard<std::mutex> lock(device);
    return std::exchange(stream.launches, 0);
  });
  module.def("configure", [](int new_order, bool misalign) {
    const std::lock_guard<std::mutex> lock(device);
    order = static_cast<Order>(new_order);
    misaligned = misalign;
  });
}
