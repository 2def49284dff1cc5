"""One way to run a peer."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple


class Setting(NamedTuple):
    engine: str
    choices: str
    program: tuple[str | Path, ...]  # a worker
    arguments: tuple[str | Path, ...]  # those after the number of threads

    @property
    def name(self) -> str:
        return f"{self.engine} {self.choices}"


# Takes the peers' folder, the model's name, and its weights: "16-bit", a value of `quantize`, or a kind of GGUF file.
# Gives nothing that is not installed.
Peer = Callable[[Path, str, str], Iterator[Setting]]


def python_worker(python: str | Path, module: str) -> tuple[str | Path, ...]:
    return python, "-P", "-m", f"workers.{module}"


def converted(home: Path, model: str) -> Path:
    """Where the scripts of `make bench` put a model's files for one peer."""
    return home / "converted" / Path(model).name
