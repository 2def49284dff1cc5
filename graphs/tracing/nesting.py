"""Takes the tensors out of a function's nested arguments or results, and puts them back."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import SUPPORTED_NODES

from atb_py.errors import expect
from atb_py.graphs.ir.sizes import Size
from atb_py.tiling.base.spec import TensorSpec

# None for a tensor. Otherwise the type, then the items of a container or the value of anything else.
# A float also has its sign: -0.0 equals 0.0, yet must not find that one's plan.
Structure = Any

_FLOATS = (float, np.floating)
_PLAIN = (int, float, complex, str, bytes, type(None), type, Enum, np.generic, torch.dtype, torch.device)


@dataclass(frozen=True)
class _Registered:
    """A container that torch's pytrees know, such as an output class of transformers."""

    kind: type
    context: Any = field(hash=False)

    def build(self, items: list[Any]) -> Any:
        return SUPPORTED_NODES[self.kind].unflatten_fn(items, self.context)


@dataclass(frozen=True)
class _Instance:
    """Any other object, by its attributes."""

    kind: type
    names: tuple[str, ...]

    def build(self, items: list[Any]) -> Any:
        instance: Any = object.__new__(self.kind)
        vars(instance).update(zip(self.names, items, strict=True))
        return instance


@dataclass(frozen=True)
class _Slice:
    """Before Python 3.12, a slice cannot be a key."""

    def build(self, items: list[Any]) -> Any:
        return slice(*items)


def flatten(value: Any, tensors: list[Any], *, result: bool = False) -> Structure:
    """Appends the tensors within `value`. An object that can be a key stays whole, unless it is a `result`."""
    kind = type(value)
    if isinstance(value, (torch.Tensor, TensorSpec)):
        tensors.append(value)
        return None
    if isinstance(value, (tuple, list)):
        return kind, tuple([flatten(item, tensors, result=result) for item in value])
    if isinstance(value, _FLOATS):
        return kind, value, math.copysign(1, value)
    if kind is Size:
        return int, int(value)
    if kind is slice:
        return _Slice(), tuple([flatten(item, tensors) for item in (value.start, value.stop, value.step)])
    if kind is not dict and kind in SUPPORTED_NODES:
        items, context = SUPPORTED_NODES[kind].flatten_fn(value)
        return _Registered(kind, context), tuple([flatten(item, tensors, result=result) for item in items])
    if kind is dict or (not isinstance(value, _PLAIN) and isinstance(value, Mapping)):
        return dict, tuple([(key, flatten(item, tensors, result=result)) for key, item in value.items()])
    if (result or not isinstance(value, Hashable)) and _is_plain_object(value):
        items = [flatten(item, tensors, result=result) for item in vars(value).values()]
        return _Instance(kind, tuple(vars(value))), tuple(items)
    return kind, value


def _is_plain_object(value: Any) -> bool:
    whole = hasattr(value, "__dict__") and not any("__new__" in vars(base) for base in type(value).__mro__[:-1])
    return whole and not callable(value) and not any(vars(base).get("__slots__") for base in type(value).__mro__)


def unflatten(structure: Structure, tensors: Iterator[Any]) -> Any:
    if structure is None:
        return next(tensors)
    kind, content = structure[0], structure[1]
    if not isinstance(kind, type):
        return kind.build([unflatten(item, tensors) for item in content])
    if issubclass(kind, (tuple, list)):
        return getattr(kind, "_make", kind)([unflatten(item, tensors) for item in content])
    return {key: unflatten(item, tensors) for key, item in content} if kind is dict else content


def leaves(structure: Structure, path: str) -> Iterator[tuple[str, Structure]]:
    """Each tensor and each other value within, with how a user would spell it."""
    if structure is None or (isinstance(structure[0], type) and not issubclass(structure[0], tuple | list | dict)):
        yield path, structure
        return
    kind, content = structure[:2]
    names = getattr(kind, "_fields", None) or getattr(kind, "names", None)
    for key, item in content if kind is dict else enumerate(content):
        yield from leaves(item, f"{path}.{names[key]}" if names else f"{path}[{key!r}]")


def objects_in(structure: Structure) -> list[type]:
    """The classes of what is neither a tensor nor a plain value."""
    return [leaf[0] for _, leaf in leaves(structure, "") if leaf and not isinstance(leaf[1], _PLAIN)]


def is_hashable(structure: Structure) -> bool:
    return structure is None or isinstance(structure[1], Hashable)


def fixed(structure: Structure, owner: str, *allowed: type) -> Structure:
    """The structure of a function's results, which must hide no traced tensor in an object that cannot be rebuilt."""
    for path, leaf in leaves(structure, "result"):
        plain = leaf is None or isinstance(leaf[1], (*_PLAIN, *allowed))
        expect(plain, f"{owner}: {path}", "tensors and plain values, in containers or objects", leaf and leaf[0])
    return structure
