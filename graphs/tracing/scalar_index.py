"""`x[i]` and `x[i] = y`, where i is a traced tensor without axes. Torch would ask for its value first."""

from typing import Any

import torch

from atb_py.errors import AtbError
from atb_py.graphs.ir.sizes import Size
from atb_py.graphs.tracing.traced import VALUE_NEEDED, Traced, value_of


def get_item(x: torch.Tensor, key: Any) -> torch.Tensor:
    """Takes each such entry out of x, as an axis of one, and leaves a 0 in the key."""
    items = _items(key)
    rest, axis = x.ndim - sum(map(_axes_taken, items)), 0
    for place, item in enumerate(items):
        if _is_scalar(item):
            taken = x.index_select(axis, torch.where(item < 0, item.long() + x.shape[axis], item.long()))
            item.tracer.aliases.note_loose_view("an index", *(value_of(item.tracer, one) for one in (x, taken)))
            x, items[place] = taken, 0
        axis += rest if item is Ellipsis else _axes_taken(item)
    return x[tuple(items)]


def set_item(x: torch.Tensor, key: Any, value: Any) -> None:
    """The other entries must give a view, which is then written by index."""
    items, indices = _items(key), list[Any]()
    rest = x.ndim - sum(map(_axes_taken, items))
    for item in items:
        if _is_scalar(item):
            indices.append(item.long())
        elif item is None or item is Ellipsis or isinstance(item, slice):
            indices += [None] * (rest if item is Ellipsis else 1)
        elif type(item) not in (int, Size):
            raise AtbError(VALUE_NEEDED)
    view = x[tuple(slice(None) if _is_scalar(item) else item for item in items)]
    torch.ops.aten.index_put_(view, indices, value.to(x.dtype) if torch.is_tensor(value) else x.new_full((), value))


def has_scalars(key: Any) -> bool:
    return any(map(_is_scalar, _items(key)))


def _items(key: Any) -> list[Any]:
    return list(key) if isinstance(key, tuple) else [key]


def _is_flags(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8)


def _is_scalar(item: Any) -> bool:
    return type(item) is Traced and not item.ndim and not item.is_floating_point() and not _is_flags(item)


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return int(item.ndim) if _is_flags(item) else 1
