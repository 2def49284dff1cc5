"""safetensors files, as a mapping that reads each tensor when it is asked for."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from atb_py.errors import AtbError
from atb_py.models.checkpoints.files import check_file, mapped
from atb_py.models.stored import Stored, Tensors
from atb_py.tiling.base.spec import Shape

_DTYPES = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}


class Checkpoint(Mapping[str, torch.Tensor]):
    def __init__(self, files: Sequence[Path], index: Mapping[str, Path]) -> None:
        copies: dict[str, dict[Path, Stored]] = {}
        for path in files:
            for name, stored in _tensors_in(path).items():
                copies.setdefault(name, {})[path] = stored
        self.stored = Tensors({n: found[_holder(n, list(found), index.get(n))] for n, found in copies.items()})

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.stored[name].tensor()

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def _holder(name: str, paths: Sequence[Path], indexed: Path | None) -> Path:
    """A shard may hold an old copy of a tensor that has moved. The index decides."""
    if indexed and indexed in paths:
        return indexed
    if len(paths) > 1:
        raise AtbError(f"{name} is in both {paths[0].name} and {paths[1].name}, and the index names neither")
    return paths[0]


def _tensors_in(path: Path) -> dict[str, Stored]:
    """safetensors checks the header. It would do so again for each mapping, and a mixture has 10,000s of tensors."""
    check_file(path)
    with _open(path) as checked, path.open("rb") as file:
        names, header = checked.keys(), json.loads(file.read(int.from_bytes(file.read(8), "little")))
        base = file.tell()
    tensors = {}
    for name in names:
        shape, (start, end) = tuple(header[name]["shape"]), header[name]["data_offsets"]
        if (dtype := _DTYPES.get(header[name]["dtype"])) is None:
            raise AtbError(f"{path}: {name}: the dtype {header[name]['dtype']} is not supported")
        tensors[name] = Stored(shape, dtype, partial(_read, path, base + start, base + end, dtype, shape))
    return tensors


def _read(path: Path, start: int, end: int, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
    return mapped(path, start, end, dtype.itemsize).view(dtype).view(shape)


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise AtbError(f"{path}: damaged or truncated: {error}") from None
    except (MemoryError, RuntimeError) as error:  # no room to map it
        raise AtbError(f"{path}: {error}") from None
