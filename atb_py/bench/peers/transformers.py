"""transformers, where our own environment has it."""

import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from atb_py.bench.peers.setting import Setting, python_worker
from atb_py.models.checkpoints.hub import find_folder


def settings(_peers: Path, model: str, weights: str) -> Iterator[Setting]:
    if weights != "16-bit" or not find_spec("transformers"):
        return
    for dtype in ("float32", "bfloat16", "float16"):
        yield Setting("transformers", dtype, python_worker(sys.executable, "transformers"), (find_folder(model), dtype))
