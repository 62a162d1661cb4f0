PYTHON ?= python3
NEWEST_PYTHON ?= python3.15
VENV ?= .venv
BIN := $(VENV)/bin
CXX_SOURCES := $(shell find ffi -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
CXX_TESTS := $(shell find tests -name '*.cc' -o -name '*.h' -o -name '*.cuh')
NATIVE_TESTS := $(filter tests/native/%,$(CXX_TESTS))
XDIST := --numprocesses auto --maxprocesses 8 --dist loadfile
# These start many processes.
SLOW_TESTS := ffi sharding/test_dlrm.py
TESTING := $(VENV)/with-flax $(VENV)/with-test $(VENV)/built
PYTEST := $(BIN)/python -m pytest $(XDIST)

# With ccache, the sanitizers' builds and a build after `make clean` reuse what has been compiled.
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)

# XLA's compiled programs are kept between workers and between runs.
test quick test-newest test-emulated: export JAX_COMPILATION_CACHE_DIR ?= $(abspath $(VENV))/xla-cache

.PHONY: demo test quick test-install test-newest test-sanitized test-portable
.PHONY: test-emulated test-gpu-compiler check-gpu test-gpu bench bench-gpu gpu docs lint format clean

demo: $(VENV)/with-examples $(VENV)/built
	$(BIN)/python examples/movielens.py $(ARGS)

test: $(TESTING)
	$(PYTEST) $(ARGS)

# One case of most tests, for use while working.
quick: $(TESTING)
	$(PYTEST) --sample $(SLOW_TESTS:%=--ignore tests/%) $(ARGS)

# Installs into clean environments outside the checkout, with each extra, and runs a job there.
test-install: $(VENV)/with-test
	for route in "sdist --extras" wheel git; do $(BIN)/python -m tests.install $$route || exit; done

# Installs a wheel as a user does, with the newest releases that NEWEST_PYTHON gets, and tests it.
test-newest: $(VENV)/with-test
	$(BIN)/python -m tests.newest --python $(NEWEST_PYTHON) --record $(VENV)/passed-newest.txt \
	  $(XDIST) $(ARGS)

# The CPU kernels without Python, built in each way that tests/native/Makefile lists.
test-sanitized: WAYS := address thread
test-portable: WAYS := clang neon no-avx2 wide
test-sanitized test-portable: $(VENV)/with-test
	@$(MAKE) --silent --file tests/native/Makefile CMAKE=$(BIN)/cmake OUT=$(VENV)/native $(WAYS)

# The CUDA kernels on the host, under AddressSanitizer and UBSan. It needs Linux and GCC.
test-emulated: $(TESTING)
	$(MAKE) --silent --jobs $(shell nproc) --file tests/cuda/emulation/Makefile \
	  PYTHON=$(BIN)/python OUT=$(VENV)/emulation
	EMULATED_CUDA=$(abspath $(VENV))/emulation/emulated.so JAX_PLATFORMS=cpu \
	  LD_PRELOAD="$(shell $(CXX) -print-file-name=libasan.so) $(shell $(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16 \
	  $(PYTEST) --capture sys -m kernels $(ARGS)

# What XLA's GPU compiler makes of our programs. It needs the CUDA kernels and toolkit, but no GPU.
test-gpu-compiler: $(TESTING) $(VENV)/gpu-compiler
	COMPILE_FOR_GPU=1 PYTHONPATH=$(VENV)/gpu-compiler JAX_PLATFORMS=cpu \
	  $(PYTEST) --dist load -m inspects $(ARGS)

# Kept apart, or JAX would look for a GPU in every other run.
$(VENV)/gpu-compiler: | $(VENV)/built
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
	  $(BIN)/pip install --quiet --upgrade --no-deps --target $@ \
	  jax-cuda13-pjrt==$$version jax-cuda13-plugin==$$version
	@touch $@

# The compiler that a build asks for on a host without one. A test configures the project with it.
$(VENV)/toolkit: | $(BIN)/pip
	$(BIN)/pip install --quiet --upgrade --target $@ \
	  "$$(cd ffi/cuda && $(abspath $(BIN))/python -c 'import build_host; print(build_host.toolkit_requirement())')"

# On a GPU, with the packages that PYTHON already has. It installs nothing, so it needs no network.
check-gpu:
	$(PYTHON) tools/check_gpu.py $(ARGS)

# On a GPU, in an environment of its own.
test-gpu bench-gpu: %-gpu:
	JAX_EMBAG_CUDA=ON $(MAKE) gpu $* VENV=$(VENV)/gpu

gpu: $(VENV)/with-cuda $(VENV)/built
	$(BIN)/python -c 'import jax; print(*jax.devices("cuda"))'

bench: $(VENV)/with-bench $(VENV)/with-peers $(VENV)/torchrec $(VENV)/built
	$(BIN)/python -m benchmarks $(ARGS)

# TorchRec asks for FBGEMM's CUDA build, which would replace the one in the extra `peers`.
$(VENV)/torchrec: $(VENV)/with-peers
	$(BIN)/pip install --quiet pyre-extensions tensordict torchmetrics tqdm
	$(BIN)/pip install --quiet --no-deps torchrec==1.8.0
	@touch $@

# The API pages are read from the source, so the kernels need not be built.
docs: $(VENV)/with-docs
	PATH=$(abspath $(BIN)):$$PATH NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build
	@echo "Open build/site/index.html."

lint: $(VENV)/built $(VENV)/with-lint $(VENV)/with-docs $(VENV)/with-bench $(VENV)/with-peers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES) $(CXX_TESTS)

format: $(VENV)/with-lint
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_SOURCES) $(CXX_TESTS)

clean:
	rm -rf $(VENV) build dist

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# An editable install: Python changes show at once, and C++ changes on the next make. The build folder
# is kept, so only what has changed is compiled again.
$(VENV)/built: pyproject.toml CMakeLists.txt $(wildcard ffi/*/CMakeLists.txt) $(CXX_SOURCES) $(NATIVE_TESTS) | $(BIN)/pip
	@echo "Building the kernels. The first time takes a few minutes."
	JAX_EMBAG_CUDA_REPORT=$(abspath $(VENV))/report \
	  $(BIN)/pip install --quiet --log $(VENV)/report/build.log --editable . \
	  --config-settings build-dir=$(or $(SKBUILD_BUILD_DIR),$(VENV)/build) \
	  --config-settings cmake.define.EMBAG_TEST_PROGRAM_DIR=$(abspath $(BIN))
	@touch $@

# Installs an extra's requirements. Asking pip for ".[extra]" would build the kernels again. It is
# resolved together with the package's own and the earlier extras', so that the versions agree.
$(VENV)/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; print(*project["dependencies"], *project["optional-dependencies"]["$*"], sep="\n")' < $< > $@.txt
	$(BIN)/pip install --quiet $$(printf -- '--requirement %s ' $(VENV)/with-*.txt)
	@touch $@
