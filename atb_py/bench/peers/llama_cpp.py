"""llama.cpp, as benchmarks/peers/llama_cpp.sh sets it up."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from atb_py.bench.peers.setting import Setting, converted

_FILES = {"16-bit": ("f16", "bf16"), "int8": ("q8_0",), "int4": ()}


def gguf_file(peers: Path, model: str, kind: str) -> Path:
    return converted(peers / "llama.cpp", model) / f"{kind.lower()}.gguf"


def settings(peers: Path, model: str, weights: str) -> Iterator[Setting]:
    for kind, flash in product(_FILES.get(weights, [weights]), ["on", "off"]):
        if (file := gguf_file(peers, model, kind)).exists():
            yield Setting("llama.cpp", f"{kind}, flash {flash}", (peers / "llama.cpp/worker",), (file, flash))
