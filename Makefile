PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := $(VENV)/bin
CXX_SOURCES := $(shell find kernels -name '*.cpp' -o -name '*.h')

.PHONY: setup demo bench test test-install test-triton test-ascend lint format

setup: $(VENV)/.built

# torch goes in first, or a dependency would bring in whichever release is newest.
# Of pythran we need only the xsimd headers, and its dependencies conflict with torch's.
$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --group dev
	$(BIN)/pip install --quiet --no-deps "pythran>=0.19,<0.20"
	touch $@

$(VENV)/.built: $(VENV)/.installed CMakeLists.txt $(CXX_SOURCES) $(wildcard tiling/*.py)
	$(BIN)/pip install --quiet --no-build-isolation --config-settings=build-dir=build/cmake --editable .
	touch $@

demo: setup
	$(BIN)/python examples/five_operators.py
	$(BIN)/atb generate $(MODEL) "What is a tensor? Answer in two sentences."

test: setup
	$(BIN)/pytest -q

test-install: $(VENV)/.installed
	$(BIN)/pytest -q tests/install/check.py

bench: setup
	PYTHON=$(BIN)/python benchmarks/llama_cpp.sh $(MODEL)
	$(BIN)/atb bench ops
	$(BIN)/atb bench model $(MODEL)
	$(BIN)/atb bench host $(MODEL)

# triton and triton-ascend both own the package `triton`, so each goes in a folder of its own, laid over $(VENV).
.venv-triton/.installed: pyproject.toml | $(VENV)/.installed
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-compile --target $(@D) --group triton
	touch $@

# torch-npu is only read: installed, it breaks `import torch` on a machine without CANN.
.venv-ascend/.installed: pyproject.toml | $(VENV)/.installed
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target $(@D) --group ascend
	$(BIN)/pip download --quiet --no-deps --dest $(@D)/wheels torch-npu==2.13.0
	touch $@

# Triton either interprets or compiles, for a whole process, so the two halves run side by side.
test-triton test-ascend: test-%: setup .venv-%/.installed
	export PYTHONPATH=.venv-$* OMP_NUM_THREADS=1; \
	TRITON_INTERPRET=1 $(BIN)/pytest -q tests/kernels/triton & \
	$(BIN)/pytest -q tests/kernels/triton; compiled=$$?; \
	wait $$! && exit $$compiled

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/.installed
	$(BIN)/ruff format --quiet .
	$(BIN)/ruff check --quiet --fix .
	$(BIN)/clang-format -i $(CXX_SOURCES)
