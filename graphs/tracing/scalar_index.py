"""`x[i]`, where i is a traced tensor without axes. Torch would ask for its value, before any operator is called."""

from typing import Any

import torch

from atb_py.graphs.tracing.traced import Traced, value_of


def without_scalars(x: torch.Tensor, key: Any) -> tuple[torch.Tensor, Any]:
    """Takes each such entry out of x, as an axis of one, and leaves a 0 in the key."""
    items = list(key) if isinstance(key, tuple) else [key]
    if not any(map(_is_scalar, items)):
        return x, key
    rest, axis = x.ndim - sum(map(_axes_taken, items)), 0
    for place, item in enumerate(items):
        if _is_scalar(item):
            taken = x.index_select(axis, torch.where(item < 0, item.long() + x.shape[axis], item.long()))
            item.tracer.aliases.note_loose_view("an index", *(value_of(item.tracer, one) for one in (x, taken)))
            x, items[place] = taken, 0
        axis += rest if item is Ellipsis else _axes_taken(item)
    return x, tuple(items)


def _is_flags(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8)


def _is_scalar(item: Any) -> bool:
    return type(item) is Traced and not item.ndim and not item.is_floating_point() and not _is_flags(item)


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return int(item.ndim) if _is_flags(item) else 1
