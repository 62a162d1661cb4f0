// jax_embag._cpu: hands the handlers and the kernels' settings to Python.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ffi/cpu/handlers.h"
#include "ffi/cpu/isa.h"
#include "ffi/cpu/memory.h"
#include "ffi/cpu/ops/ops.h"

namespace nb = nanobind;

NB_MODULE(_cpu, module) {
  module.def("registrations", [] {
    nb::dict capsules;
    embag::Handlers handlers = embag::BagHandlers();
    handlers.merge(embag::RunHandlers());
    for (const auto& [name, handler] : handlers) {
      capsules[name.c_str()] = nb::capsule(reinterpret_cast<void*>(handler));
    }
    return capsules;
  });
  module.def("available_isas", embag::AvailableIsas);
  module.def("active_isa", embag::ActiveIsa);
  module.def("select_isa", embag::SelectIsa);
  module.def("enable_huge_pages", embag::EnableHugePages);
  nb::dict needs;
  for (const char* name : {"pool_transpose", "pick_transpose", "id_counts"}) {
    needs[name] = embag::kScratchBytesPerId;
  }
  needs["sort"] = embag::kSortScratchBytesPerId;
  needs["multi_take_transpose"] = embag::kMultiScratchBytesPerId;
  module.attr("SCRATCH_BYTES_PER_ID") = needs;
}
