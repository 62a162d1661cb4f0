PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CXX_SOURCES := $(shell find ffi -name '*.cc' -o -name '*.h')

.PHONY: demo test bench lint format clean

demo: $(VENV)/built $(VENV)/with-examples
	$(BIN)/python examples/movielens.py

test: $(VENV)/built $(VENV)/with-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile $(ARGS)

bench: $(VENV)/built $(VENV)/with-bench $(VENV)/with-peers
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/built $(VENV)/with-lint $(VENV)/with-bench $(VENV)/with-peers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/with-lint
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_SOURCES)

clean:
	rm -rf $(VENV) build dist

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# An editable install: Python changes show at once, and C++ changes on the next make.
$(VENV)/built: pyproject.toml CMakeLists.txt ffi/cpu/CMakeLists.txt $(CXX_SOURCES) | $(BIN)/pip
	@echo "Building the kernels, which takes a few minutes."
	$(BIN)/pip install --quiet --editable .
	@touch $@

# Installs one extra's requirements. Asking pip for ".[extra]" would build the kernels again.
$(VENV)/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["optional-dependencies"]["$*"], sep="\n")' < $< > $@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	@touch $@
