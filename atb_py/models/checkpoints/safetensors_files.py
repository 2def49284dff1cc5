"""safetensors files. Only their headers are read, until a tensor is asked for."""

import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from atb_py.errors import AtbError, expect, naming, one_line
from atb_py.models.checkpoints.files import check_file, check_tensor_name, mapped
from atb_py.models.stored import Stored, Tensors
from atb_py.tiling.base.spec import Shape

_MAX_AXES, _MAX_VALUES = 16, 1 << 48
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


def read_tensors(files: Sequence[Path], index: Mapping[str, Path]) -> Tensors:
    copies: dict[str, dict[Path, Stored]] = {}
    for path in files:
        for name, stored in _tensors_in(path).items():
            copies.setdefault(name, {})[path] = stored
    return Tensors({name: found[_holder(name, list(found), index.get(name))] for name, found in copies.items()})


def _holder(name: str, paths: Sequence[Path], indexed: Path | None) -> Path:
    """A shard may hold an old copy of a tensor that has moved. The index decides."""
    if indexed and indexed in paths:
        return indexed
    if len(paths) > 1:
        raise AtbError(f"{name} is in both {paths[0]} and {paths[1].name}, and the index names neither")
    return paths[0]


def _tensors_in(path: Path) -> dict[str, Stored]:
    """safetensors checks the header. It would do so again for each mapping, and a mixture has 10,000s of tensors."""
    check_file(path)
    with _open(path) as checked, path.open("rb") as file:
        names, header = checked.keys(), json.loads(file.read(int.from_bytes(file.read(8), "little")))
        base = file.tell()
    with naming(str(path)):
        return {name: _stored(path, base, name, header[name]) for name in names}


def _stored(path: Path, base: int, name: str, entry: Mapping[str, Any]) -> Stored:
    check_tensor_name(name)
    shape, (start, end) = tuple(entry["shape"]), entry["data_offsets"]
    if (dtype := _DTYPES.get(entry["dtype"])) is None:
        raise AtbError(f"{name}: the dtype {entry['dtype']} is not supported")
    # The file's size does not bound the other axes of an empty tensor.
    valid = len(shape) <= _MAX_AXES and math.prod(filter(None, shape)) <= _MAX_VALUES
    expect(valid, f"damaged: {name}", "a shape that a tensor can have", reprlib.repr(list(shape)))
    return Stored(shape, dtype, partial(_read, path, base + start, base + end, dtype, shape))


def _read(path: Path, start: int, end: int, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
    return mapped(path, start, end, dtype.itemsize).view(dtype).view(shape)


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise AtbError(f"{path}: damaged or truncated: {one_line(error)}") from None
    except (MemoryError, RuntimeError) as error:  # no room to map it
        raise AtbError(f"{path}: {error}") from None
