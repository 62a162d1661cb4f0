# Builds ffi/cuda for the host, with sanitizers, as one library with the modules _cuda and _hosting.
# It is run from the project's root, which sets PYTHON and OUT.
HERE := tests/cuda/emulation
folder_of = $(shell $(PYTHON) -c "import importlib.util as u; print(*u.find_spec('$1').submodule_search_locations)")
NANOBIND := $(call folder_of,nanobind)
SYSTEM := $(call folder_of,jaxlib)/include $(NANOBIND)/include $(NANOBIND)/ext/robin_map/include \
  $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('include'))")

SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
FLAGS := -std=c++17 -fPIC -fvisibility=hidden -fno-strict-aliasing -MMD -MP -I. -I$(HERE)/include \
  $(SYSTEM:%=-isystem %) -DEMBAG_ISA=generic '-DEMBAG_ISA_HEADER="ffi/cpu/simd/generic.h"'
CHECKED := $(wildcard ffi/cuda/ops/*.cu) ffi/cuda/handlers.cc ffi/cuda/mailbox.cc \
  $(wildcard ffi/common/*.cc)
PLAIN := ffi/cpu/kernels/store.cc $(wildcard $(HERE)/*.cc)
OBJECTS := $(patsubst %,$(OUT)/%.o,$(CHECKED) $(PLAIN))

$(OUT)/emulated.so: $(OBJECTS) $(OUT)/nanobind.o
	$(CXX) -shared $(SANITIZE) $^ -o $@

$(CHECKED:%=$(OUT)/%.o): EXTRA := -Og -g1 $(SANITIZE)
$(PLAIN:%=$(OUT)/%.o): EXTRA := -O1

$(OUT)/%.o: %
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(EXTRA) -Wall -Wextra -Wshadow -Wno-unknown-pragmas -Werror -x c++ -c $< -o $@

$(OUT)/nanobind.o:
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -c $(NANOBIND)/src/nb_combined.cpp -o $@

-include $(OBJECTS:.o=.d)
