"""A folder of safetensors files, as a mapping that reads each tensor when it is asked for."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from atb_py.errors import AtbError
from atb_py.models.checkpoints.files import INDEX, WEIGHTS, unreadable, weight_files


class Checkpoint(Mapping[str, torch.Tensor]):
    """A tensor is a fresh mapping of its file, so its pages leave memory with it, and an unread one costs none."""

    def __init__(self, folder: Path) -> None:
        files = weight_files(folder)
        if not files:
            raise AtbError(
                f"{folder}: has neither {WEIGHTS} nor {INDEX}; pickles (.bin, .pt) and GGUF are never loaded"
            )
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in files:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    self._files[name], self.shapes[name] = path, tuple(file.get_slice(name).get_shape())

    def __getitem__(self, name: str) -> torch.Tensor:
        with _open(self._files[name]) as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (FileNotFoundError, SafetensorError) as error:
        raise unreadable(path, f"damaged or truncated: {error}") from None
