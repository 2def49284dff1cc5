"""ONNX Runtime GenAI, as benchmarks/peers/onnxruntime.sh sets it up."""

from collections.abc import Iterator
from pathlib import Path

from atb_py.bench.peers.setting import Setting, converted, python_worker

# By folder. On a CPU it has no 16-bit product, so what matches 16-bit weights without loss is fp32.
_WIDE = {"fp32": "fp32 (it has no 16-bit path)"}
_INT8 = {f"int8-block{block}": f"int8, blocks of {block}, level 4" for block in (32, 64)}


def settings(peers: Path, model: str, int8: bool) -> Iterator[Setting]:
    home = peers / "onnxruntime"
    for name, choices in (_INT8 if int8 else _WIDE).items():
        if (folder := converted(home, model) / name).exists():
            yield Setting("ONNX Runtime", choices, python_worker(home / "venv/bin/python", "onnxruntime"), (folder,))
