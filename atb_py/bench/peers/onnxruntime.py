"""ONNX Runtime GenAI, as benchmarks/peers/onnxruntime.sh sets it up."""

from collections.abc import Iterator
from pathlib import Path

from atb_py.bench.peers.setting import Setting, converted, python_worker

# By folder. On a CPU it has no 16-bit product, so what matches 16-bit weights without loss is fp32.
_FOLDERS = {
    "16-bit": {"fp32": "fp32 (it has no 16-bit path)"},
    **{
        weights: {f"{weights}-block{block}": f"{weights}, blocks of {block}, level 4" for block in (32, 64)}
        for weights in ("int8", "int4")
    },
}


def settings(peers: Path, model: str, weights: str) -> Iterator[Setting]:
    home = peers / "onnxruntime"
    for name, choices in _FOLDERS.get(weights, {}).items():
        if (folder := converted(home, model) / name).exists():
            yield Setting("ONNX Runtime", choices, python_worker(home / "venv/bin/python", "onnxruntime"), (folder,))
