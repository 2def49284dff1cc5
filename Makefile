PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := $(VENV)/bin
CXX_SOURCES := $(shell find kernels tests -name '*.cpp' -o -name '*.h')

.PHONY: setup demo bench test test-install test-triton test-ascend test-safety test-sanitize test-aarch64
.PHONY: test-torch serve test-vllm bench-peers bench-serve docs lint format

setup: $(VENV)/.built

# torch goes in first, or a dependency would bring in whichever release is newest.
# Of pythran we need only the xsimd headers, and its dependencies conflict with torch's. So later installs
# are told not to warn of them.
$(VENV)/.tools: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet torch==2.13.0 --group build
	$(BIN)/pip install --quiet --no-compile --no-deps "pythran>=0.19,<0.20"
	touch $@

$(VENV)/.installed: $(VENV)/.tools
	$(BIN)/pip install --quiet --no-warn-conflicts --group dev
	touch $@

SOURCES = CMakeLists.txt $(wildcard cmake/*.*) $(CXX_SOURCES) $(shell find tiling -name '*.py')
INSTALL = $(BIN)/pip install --quiet --no-warn-conflicts --no-build-isolation --editable .

$(VENV)/.built: $(VENV)/.installed $(SOURCES)
	$(INSTALL) --config-settings=build-dir=build/cmake
	touch $@

# The demo needs no test tools, and only the kernels that this machine will choose.
$(VENV)/.demo: $(VENV)/.tools $(SOURCES)
	$(INSTALL) --no-compile $(addprefix --config-settings=,build-dir=build/demo cmake.define.ATB_ISAS=native \
		cmake.define.CMAKE_UNITY_BUILD=ON cmake.define.CMAKE_UNITY_BUILD_BATCH_SIZE=20)
	touch $@

demo: $(if $(wildcard $(VENV)/.built),setup,$(VENV)/.demo)
	$(BIN)/python examples/five_operators.py
	$(BIN)/atb generate $(MODEL) "What is a tensor? Answer in two sentences."

test: setup
	$(BIN)/pytest -q

test-install: $(VENV)/.installed
	$(BIN)/pytest -q tests/install/check.py

# Another release of torch, laid over $(VENV). It is not in CI, as its CUDA build takes 6 GB.
TORCH ?= 2.9.1
.venv-torch-%/.installed: | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target $(@D) torch==$*
	touch $@

test-torch: setup .venv-torch-$(TORCH)/.installed
	PYTHONPATH=.venv-torch-$(TORCH) $(BIN)/pytest -q tests/graphs tests/atb_py/calls tests/atb_py/integrations tests/released

test-safety: setup
	$(BIN)/pytest -q tests/safety/test_*.py

# These two send every launch to tests/native/harness.cpp. Unity builds pay for xsimd's headers once for many kernels.
HARNESS = cmake -S . --log-level=WARNING -DATB_HARNESS=ON -DPython_EXECUTABLE=$(abspath $(BIN))/python \
	-DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=20 -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all -g1 --param=asan-instrumentation-with-call-threshold=0
ISA = $(shell $(BIN)/python -c "from atb_py.kernels.cpu import isa; print(isa.candidates()[0].library)")
CASES = tests/test_cases.py::test_case_list tests/kernels/cpu/test_products.py tests/kernels/cpu/test_codes.py \
	tests/graphs/test_random_graphs.py

test-sanitize: setup
	$(HARNESS) -B build/sanitize -DATB_ISAS=$(ISA) -DATB_OPTIMIZE=-Og -DATB_PLAIN_TILE_ROWS=12 \
		-DCMAKE_CXX_FLAGS="$(SANITIZERS)"
	cmake --build build/sanitize --parallel $(shell nproc)
	$(BIN)/pytest -q -p remote --harness "build/sanitize/harness build/sanitize/libkernels_$(ISA).so" \
		$(CASES) tests/safety/test_bad_input.py tests/native/test_*.py

test-aarch64: setup
	$(HARNESS) -B build/aarch64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS=-Wno-psabi
	cmake --build build/aarch64 --parallel $(shell nproc)
	$(BIN)/pytest -q -p remote $(CASES) tests/ops/test_same_bits.py tests/ops/test_against_torch.py \
		--harness "qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/harness build/aarch64/libkernels_neon.so"

PEERS ?= llama_cpp openvino onnxruntime

bench-peers: setup
	for peer in read_loop multiply_loop $(PEERS); do PYTHON=$(BIN)/python benchmarks/peers/$$peer.sh $(MODEL) || exit; done
	PYTHON=$(BIN)/python benchmarks/peers/encoders.sh

bench: bench-peers
	$(BIN)/atb bench ops $(FLAGS)
	$(BIN)/atb bench model $(MODEL) $(FLAGS)
	$(BIN)/atb bench encoders $(FLAGS)
	$(BIN)/atb bench host $(MODEL) $(FLAGS)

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

# vllm-ascend is only read, as it cannot be imported without CANN.
$(VLLM)/wheels/.downloaded: $(VLLM)/.installed
	$(VLLM)/bin/pip download --quiet --no-deps --dest $(@D) vllm-ascend==0.35.0rc1
	touch $@

# The wheel is made in the main environment's build folder, so no kernel is compiled twice.
$(VLLM)/.built: $(VLLM)/.installed $(VENV)/.built $(shell find atb_py graphs kernels ops tiling -name '*.py')
	rm -rf build/vllm
	$(BIN)/pip wheel --quiet --no-deps --no-build-isolation --config-settings=build-dir=build/cmake -w build/vllm .
	$(VLLM)/bin/pip uninstall --quiet --yes atb-py
	$(VLLM)/bin/pip install --quiet "$$(ls build/vllm/*.whl)[gguf]"
	touch $@

# Compiling vLLM's modules anew in each of a server's processes would take most of its start-up.
serve test-vllm bench-serve: export PYTHONDONTWRITEBYTECODE =

serve: $(VLLM)/.built
	$(VLLM)/bin/atb serve $(MODEL) $(FLAGS)

test-vllm: $(VLLM)/.built $(VLLM)/wheels/.downloaded .venv-triton/.installed
	PYTHONPATH=.venv-triton TRITON_INTERPRET=1 $(VLLM)/bin/pytest -q tests/vllm_live/test_accelerators.py & \
	$(VLLM)/bin/pytest -q tests/vllm_live; served=$$?; \
	wait $$! && exit $$served

bench-serve: $(VLLM)/.built
	PYTHON=$(BIN)/python benchmarks/peers/llama_cpp.sh $(MODEL)
	$(VLLM)/bin/python benchmarks/serving.py $(MODEL) $(FLAGS)

# The site is made from the source alone, so its environment has no torch and no kernels.
.venv-docs/.installed: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile "pip>=25.1"
	$(@D)/bin/pip install --quiet --no-compile --group docs
	touch $@

docs: .venv-docs/.installed
	NO_MKDOCS_2_WARNING=1 .venv-docs/bin/mkdocs build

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
