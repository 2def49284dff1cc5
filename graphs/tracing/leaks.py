"""A traced tensor that a function stores in an object is taken back, and refused: no later call would store another."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from atb_py.errors import AtbError
from atb_py.graphs.tracing.containers import differs, items_of, refill, shallow
from atb_py.graphs.tracing.traced import Traced


@contextmanager
def refusing_leaks(objects: Sequence[Any]) -> Iterator[None]:
    """Also if the function fails, these objects and all that they hold are left without traced tensors."""
    found = [(owner, container, shallow(container)) for owner, container in _containers(objects)]
    try:
        yield
    finally:
        changed = [entry for entry in found if differs(*entry[1:])]
        leaks = [owner for owner, container, before in changed if _traced_in(container) - _traced_in(before)]
        for _, container, before in changed if leaks else ():
            refill(container, before)
    if leaks:
        raise AtbError(
            f"the function stores a tensor in a {leaks[0]}, which later calls would not do; "
            "return the tensor, keep it in a list or dict argument, or write it in place"
        )


def _containers(roots: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each list and dict that can be reached through attributes, with the class of the object that has it."""
    waiting, seen = [(type(root).__name__, root) for root in roots], set[int]()
    for owner, value in waiting:
        opaque = isinstance(value, torch.Tensor | ModuleType) or (
            callable(value) and not isinstance(value, torch.nn.Module)
        )
        if opaque or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, list | dict):
            yield owner, value
        if isinstance(value, list | tuple | dict):
            waiting += [(owner, item) for item in items_of(value) if not isinstance(item, int | float | str)]
        elif isinstance(getattr(value, "__dict__", None), dict):
            waiting.append((type(value).__name__, vars(value)))


def _traced_in(container: Any) -> set[int]:
    """Within new objects too, but not within modules, which have their own entries."""
    items = [item for item in items_of(container) if not isinstance(item, torch.nn.Module)]
    nested = [part for _, found in _containers(items) for part in items_of(found)]
    return {id(x) for item in (*items, *nested) for x in (item if type(item) is tuple else [item]) if type(x) is Traced}
