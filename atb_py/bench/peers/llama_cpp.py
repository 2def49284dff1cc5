"""llama.cpp, as benchmarks/peers/llama_cpp.sh sets it up."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from atb_py.bench.peers.setting import Setting, converted


def settings(peers: Path, model: str, int8: bool) -> Iterator[Setting]:
    home = peers / "llama.cpp"
    for weights, flash in product(["q8_0"] if int8 else ["f16", "bf16"], ["on", "off"]):
        if (file := converted(home, model) / f"{weights}.gguf").exists():
            yield Setting("llama.cpp", f"{weights}, flash {flash}", (home / "worker",), (file, flash))
