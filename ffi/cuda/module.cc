// jax_embag._cuda: hands the handlers and their needs to Python. Importing it makes no CUDA call.
#include <nanobind/nanobind.h>

#include "ffi/cuda/handlers.h"

namespace nb = nanobind;

NB_MODULE(_cuda, module) {
  module.def("registrations", [] {
    nb::dict capsules;
    for (const auto& [name, target] : embag::cuda::Targets()) {
      capsules[name.c_str()] = nb::capsule(reinterpret_cast<void*>(target.handler));
    }
    return capsules;
  });
  nb::dict needs;
  for (const auto& [name, target] : embag::cuda::Targets()) {
    needs[name.c_str()] = nb::make_tuple(target.scratch.bytes_per_id, target.scratch.partial_rows);
  }
  module.attr("SCRATCH_NEEDS") = needs;
  module.attr("FIXED_SCRATCH_BYTES") = embag::cuda::kFixedScratchBytes;
  module.attr("PIECE") = embag::cuda::kPiece;
  module.attr("MAX_LEVELS") = embag::cuda::kMaxLevels;
}
