// jax_embag._cpu: hands the handlers and the kernels' settings to Python.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ffi/cpu/handlers.h"
#include "ffi/cpu/huge_pages.h"
#include "ffi/cpu/isa.h"

namespace nb = nanobind;

NB_MODULE(_cpu, module) {
  module.def("registrations", [] {
    nb::dict capsules;
    for (const auto& [name, target] : embag::Targets()) {
      capsules[name.c_str()] = nb::capsule(reinterpret_cast<void*>(target.handler));
    }
    return capsules;
  });
  module.def("available_isas", embag::AvailableIsas);
  module.def("active_isa", embag::ActiveIsa);
  module.def("select_isa", embag::SelectIsa);
  module.def("enable_huge_pages", embag::EnableHugePages);
  nb::dict needs;
  for (const auto& [name, target] : embag::Targets()) {
    if (target.scratch_bytes_per_id > 0) needs[name.c_str()] = target.scratch_bytes_per_id;
  }
  module.attr("SCRATCH_BYTES_PER_ID") = needs;
}
