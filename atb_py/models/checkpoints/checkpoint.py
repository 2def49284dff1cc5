"""safetensors files, as a mapping that reads each tensor when it is asked for."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from atb_py.errors import AtbError
from atb_py.models.checkpoints.files import check_file


class Checkpoint(Mapping[str, torch.Tensor]):
    """A tensor is a fresh mapping of its file, so its pages leave memory with it, and an unread one costs none."""

    def __init__(self, files: Sequence[Path], index: Mapping[str, Path]) -> None:
        copies: dict[str, dict[Path, tuple[int, ...]]] = {}
        for path in files:
            check_file(path)
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    copies.setdefault(name, {})[path] = tuple(file.get_slice(name).get_shape())
        self._files = {name: _holder(name, list(paths), index.get(name)) for name, paths in copies.items()}
        self.shapes = {name: copies[name][path] for name, path in self._files.items()}

    def __getitem__(self, name: str) -> torch.Tensor:
        with _open(self._files[name]) as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _holder(name: str, paths: Sequence[Path], indexed: Path | None) -> Path:
    """A shard may hold an old copy of a tensor that has moved. The index decides."""
    if indexed and indexed in paths:
        return indexed
    if len(paths) > 1:
        raise AtbError(f"{name} is in both {paths[0].name} and {paths[1].name}, and the index names neither")
    return paths[0]


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise AtbError(f"{path}: damaged or truncated: {error}") from None
    except (MemoryError, RuntimeError) as error:  # no room to map it
        raise AtbError(f"{path}: {error}") from None
