"""The settings that could be a peer's best on an encoder, as benchmarks/peers/encoders.sh converts it."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from atb_py.bench.peers.openvino import precision_hints
from atb_py.bench.peers.setting import Setting, converted, python_worker


def settings(peers: Path, model: str, form: str, precision: str) -> list[Setting]:
    """Nothing that is not installed."""
    found = (
        *_onnxruntime(peers / "onnxruntime", model, form, precision),
        *_openvino(peers / "openvino", model, form, precision),
    )
    return [setting for setting in found if Path(setting.arguments[0]).exists()]


def _onnxruntime(home: Path, model: str, form: str, precision: str) -> Iterator[Setting]:
    weights = "int8" if precision == "int8" else "fp32"
    choices = "fp32 (it has no 16-bit path)" if precision == "bf16" else weights
    program = python_worker(home / "venv/bin/python", "onnxruntime_encoder")
    yield Setting("ONNX Runtime", choices, program, (converted(home, model) / f"{form}-{weights}.onnx",))


def _openvino(home: Path, model: str, form: str, precision: str) -> Iterator[Setting]:
    narrow = [hint for hint in precision_hints() if hint == "bf16"]
    hints = {"fp32": ["f32"], "bf16": narrow or ["f32"], "int8": ["f32", *narrow]}[precision]
    files = ["int8-weights", "int8-calibrated"] if precision == "int8" else ["fp32"]
    program = python_worker(home / "venv/bin/python", "openvino_encoder")
    for weights, hint, shapes in product(files, hints, ("static", "dynamic")):
        file = converted(home, model) / f"{form}-{weights}.xml"
        yield Setting("OpenVINO", f"{weights}, {hint} hint, {shapes} shapes", program, (file, hint, shapes))
