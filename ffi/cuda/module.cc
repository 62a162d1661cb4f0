// jax_embag._cuda: hands the handlers and their needs to Python. Importing it makes no CUDA call.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include "ffi/cuda/handlers.h"
#include "ffi/cuda/ops/ops.h"

namespace nb = nanobind;

NB_MODULE(_cuda, module) {
  module.def("registrations", [] {
    nb::dict capsules;
    for (const auto& [name, target] : embag::cuda::Targets()) {
      capsules[name.c_str()] = nb::capsule(reinterpret_cast<void*>(target.handler));
    }
    return capsules;
  });
  module.def("probe_device", embag::cuda::ProbeDevice, nb::call_guard<nb::gil_scoped_release>());
  nb::dict needs;
  for (const auto& [name, target] : embag::cuda::Targets()) {
    const embag::cuda::ScratchNeed need = target.scratch;
    needs[name.c_str()] = nb::make_tuple(need.fixed_bytes, need.bytes_per_id, need.partial_rows);
  }
  module.attr("SCRATCH_NEEDS") = needs;
  module.attr("PIECE") = embag::cuda::kPiece;
  module.attr("BYTES_PER_SLOT") = embag::cuda::kBytesPerSlot;
}
