"""Changes that a traced function makes to the lists and dicts among its arguments are made again after each call."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from atb_py.graphs.tracing import nesting
from atb_py.graphs.tracing.containers import differs, items_of, refill, shallow


def _parts(value: Any) -> list[Any]:
    """An argument and all within it, in an order that its structure decides."""
    nested = isinstance(value, list | tuple | Mapping)
    return [value, *(part for item in (items_of(value) if nested else ()) for part in _parts(item))]


@dataclass(frozen=True)
class _Part:
    """Stands for the caller's own object, by its place among the parts of the arguments."""

    place: int

    def __call__(self, parts: Sequence[Any]) -> Any:
        return parts[self.place]


@dataclass(frozen=True)
class Changes:
    """The structure of a call that changes its arguments: of its result, and of each changed container's content."""

    structure: nesting.Structure

    def deliver(self, arguments: Any, tensors: Sequence[Any]) -> Any:
        parts = _parts(arguments)
        result, contents = nesting.unflatten(self.structure, iter(tensors))
        for place, content in contents.items():
            refill(parts[place], _replace_items(content, lambda x: x(parts) if isinstance(x, _Part) else x))
        return result(parts) if isinstance(result, _Part) else result


def _replace_items(content: Any, function: Any) -> Any:
    if isinstance(content, dict):
        return {key: function(item) for key, item in content.items()}
    return list(map(function, content))


class Arguments:
    """Made before the function runs, from what it is about to get."""

    def __init__(self, arguments: Any) -> None:
        self._parts = _parts(arguments)
        self._before = {i: shallow(x) for i, x in enumerate(self._parts) if isinstance(x, list | MutableMapping)}

    def objects(self) -> list[Any]:
        return [x for x in self._parts if not isinstance(x, list | tuple | Mapping)]

    def structure(self, result: Any, tensors: list[Any], name: str) -> Any:
        """Of the result, with the changes to the arguments if there are any. Appends the tensors of both."""
        places = {id(part): _Part(i) for i, part in enumerate(self._parts)}
        contents = {
            i: _replace_items(shallow(self._parts[i]), lambda x: places.get(id(x), x))
            for i, before in self._before.items()
            if differs(self._parts[i], before)
        }
        if not contents:
            return nesting.fixed(nesting.flatten(result, tensors, result=True), name)
        result = result if isinstance(result, torch.Tensor) else places.get(id(result), result)
        structure = nesting.flatten((result, contents), tensors, result=True)
        return Changes(nesting.fixed(structure, name, _Part))
