PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := $(VENV)/bin
CXX_SOURCES := $(shell find kernels -name '*.cpp' -o -name '*.h')

.PHONY: setup demo bench test test-install test-triton test-ascend lint format serve test-vllm bench-serve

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

# vLLM has its own environment, as it wants an older transformers. Only its Python half is built.
VLLM := .venv-vllm
$(VLLM)/.installed:
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/pip install --quiet "pip>=25.1"
	$(VLLM)/bin/pip install --quiet --no-compile torch==2.13.0 numpy pytest \
		setuptools-scm setuptools-rust wheel cmake ninja jinja2 packaging regex
	VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=0.35.0 \
		$(VLLM)/bin/pip install --quiet --no-compile --no-build-isolation --no-binary vllm vllm==0.35.0
	$(VLLM)/bin/pip uninstall --quiet --yes triton
	touch $@

# The wheel is made in the main environment's build folder, so no kernel is compiled twice.
$(VLLM)/.built: $(VLLM)/.installed $(VENV)/.built $(shell find atb_py graphs kernels ops tiling -name '*.py')
	rm -rf build/vllm
	$(BIN)/pip wheel --quiet --no-deps --no-build-isolation --config-settings=build-dir=build/cmake -w build/vllm .
	$(VLLM)/bin/pip uninstall --quiet --yes atb-py
	$(VLLM)/bin/pip install --quiet build/vllm/*.whl
	touch $@

serve: $(VLLM)/.built
	$(VLLM)/bin/atb serve $(MODEL) $(FLAGS)

test-vllm: $(VLLM)/.built
	$(VLLM)/bin/pytest -q tests/vllm_live

bench-serve: $(VLLM)/.built
	PYTHON=$(BIN)/python benchmarks/llama_cpp.sh $(MODEL)
	$(VLLM)/bin/python benchmarks/serving.py $(MODEL) $(FLAGS)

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
