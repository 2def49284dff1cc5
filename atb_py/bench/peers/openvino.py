"""OpenVINO GenAI, as benchmarks/peers/openvino.sh sets it up."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from atb_py.bench.peers.setting import Setting, converted, python_worker

# The 16-bit precision hints, and the processor's features that give each. Without one, OpenVINO only emulates it.
_FEATURES = {"bf16": {"avx512_bf16", "amx_bf16"}, "f16": {"avx512_fp16", "amx_fp16", "asimdhp"}}
_WORKERS = {"SDPA": "openvino_sdpa", "scheduler": "openvino_scheduler"}


def settings(peers: Path, model: str, weights: str) -> Iterator[Setting]:
    home, weights = peers / "openvino", "fp16" if weights == "16-bit" else weights
    if not (folder := converted(home, model) / weights).exists():
        return
    for hint, (attention, worker) in product(precision_hints(), _WORKERS.items()):
        # Left alone, the KV cache may have 8 bits. Ours has 16.
        properties = f"INFERENCE_PRECISION_HINT={hint}", f"KV_CACHE_PRECISION={'bf16' if hint == 'bf16' else 'f16'}"
        program = python_worker(home / "venv/bin/python", worker)
        yield Setting("OpenVINO", f"{weights}, {hint} hint, {attention}", program, (folder, *properties))


def precision_hints() -> list[str]:
    cpuinfo = Path("/proc/cpuinfo")
    present = set(cpuinfo.read_text().split() if cpuinfo.exists() else ())
    return ["f32", *(hint for hint, features in _FEATURES.items() if features & present)]
