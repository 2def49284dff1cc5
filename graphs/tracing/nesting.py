"""Takes the tensors out of a function's nested arguments or results, and puts them back."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from atb_py.errors import expect
from atb_py.graphs.ir.sizes import Size
from atb_py.graphs.tracing.traced import Traced
from atb_py.tiling.base.spec import TensorSpec

# None for a tensor. Otherwise the type, then the items of a container or the value of anything else.
# A float also has its sign: -0.0 equals 0.0, yet must not find that one's plan.
Structure = Any

_FLOATS = (float, np.floating)


def flatten(value: Any, tensors: list[Any]) -> Structure:
    """Appends the tensors within `value`."""
    if isinstance(value, torch.Tensor | Traced | TensorSpec):
        tensors.append(value)
        return None
    if isinstance(value, tuple | list):
        return type(value), tuple([flatten(item, tensors) for item in value])
    if isinstance(value, dict):
        return dict, tuple([(key, flatten(item, tensors)) for key, item in value.items()])
    if isinstance(value, _FLOATS):
        return type(value), value, math.copysign(1, value)
    return (int, int(value)) if isinstance(value, Size) else (type(value), value)


def unflatten(structure: Structure, tensors: Iterator[Any]) -> Any:
    if structure is None:
        return next(tensors)
    kind, content = structure[0], structure[1]
    if issubclass(kind, tuple | list):
        return getattr(kind, "_make", kind)([unflatten(item, tensors) for item in content])
    return {key: unflatten(item, tensors) for key, item in content} if kind is dict else content


def leaves(structure: Structure, path: str) -> Iterator[tuple[str, Structure]]:
    """Each tensor and each other value within, with how a user would spell it."""
    if structure is None or not issubclass(structure[0], tuple | list | dict):
        yield path, structure
        return
    kind, content = structure
    for key, item in content if kind is dict else enumerate(content):
        yield from leaves(item, f"{path}.{kind._fields[key]}" if hasattr(kind, "_fields") else f"{path}[{key!r}]")


def check_unchanged(value: Any, structure: Structure, tensors: Iterator[Traced], path: str) -> None:
    """For an argument that `unflatten` made, once the function has run. The caller's own would miss any change."""
    now: list[Any] = []
    same = flatten(value, now) == structure
    same = same and all(isinstance(x, Traced) and x.value is next(tensors).value for x in now)
    expect(same, path, "its lists and dicts left as they were given", "a change; return the new values instead")


def is_hashable(structure: Structure) -> bool:
    return structure is None or isinstance(structure[1], Hashable)


def fixed(structure: Structure, owner: str) -> Structure:
    """The structure of a function's results, which must hide no traced tensor in an object of its own."""
    for path, leaf in leaves(structure, "result"):
        plain = leaf is None or isinstance(leaf[1], int | float | str | torch.dtype | None)
        expect(plain, f"{owner}: {path}", "tensors and plain values, in tuples, lists and dicts", leaf and leaf[0])
    return structure
