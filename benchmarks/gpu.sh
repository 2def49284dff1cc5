#!/usr/bin/env bash
# Builds atb-py on a bare machine with an NVIDIA GPU, checks it, and benchmarks it. Reports go to build/gpu/.
# Needs Python 3.11 or later, a C++20 compiler and PyPI. LAYERS sets the depth of the Llama-8B-shaped model.
set -euo pipefail
cd "$(dirname "$0")/.."

bin=.venv-cuda/bin reports=build/gpu
mkdir -p "$reports"
nvidia-smi | tee "$reports/nvidia-smi.txt"

# A torch and a Triton that the machine already has are the ones that match its driver.
"${PYTHON:-python3}" -m venv --system-site-packages .venv-cuda
"$bin/pip" install --quiet ".[cuda]" "transformers==5.27.*"

"$bin/atb" check --device cuda --report "$reports/check.txt"
"$bin/atb" bench ops --device cuda | tee "$reports/ops.txt"
"$bin/atb" bench model --device cuda --layers "${LAYERS:-32}" | tee "$reports/decode.txt"
