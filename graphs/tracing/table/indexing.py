"""Operators that pick values by index. Most become a Gather, whose kernel checks the indices."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from atb_py.graphs.tracing.table.ranges import range_of
from atb_py.graphs.tracing.table.rows import Declined, apply, axis_of, decline_if, row
from atb_py.graphs.tracing.traced import Traced
from atb_py.ops.elementwise.arange import Arange
from atb_py.ops.movement.gather import Gather
from atb_py.ops.movement.reshape import Expand
from atb_py.ops.movement.scatter_rows import Scatter
from atb_py.tiling.base.view import is_unit


@row("embedding")
def _embedding(weight: Tensor, indices: Tensor, *_for_gradients: Any) -> Tensor:
    decline_if(weight.ndim != 2)
    return apply(Gather(), weight, indices)


@row("index_select")
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    decline_if(index.ndim > 1 or not x.ndim)
    return apply(Gather(axis_of(x, dim)), x, index.reshape(index.numel()))


@row("flip")
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = {axis_of(x, dim) for dim in dims}
    decline_if(len(axes) != len(dims))
    for axis in axes if x.ndim else ():
        x = apply(Gather(axis), x, apply(Arange(x.shape[axis] - 1, x.shape[axis], -1)))
    return x


@row("gather")
def _gather(x: Tensor, dim: int, index: Traced, *, sparse_grad: bool = False) -> Tensor:
    decline_if(x.ndim != index.ndim or not x.ndim)
    dim = axis_of(x, dim)
    for axis, size in enumerate(index.shape):
        x = x if axis == dim else x.narrow(axis, 0, size)
    if index.numel() and _is_repeated_after(index, dim):  # whole rows are taken, as in pooling
        return apply(Gather(dim, dim), x, _first_of_rows(index, dim))
    return apply(Gather(x.ndim - 1, x.ndim - 1), x.movedim(dim, -1), index.movedim(dim, -1)).movedim(-1, dim)


def _first_of_rows(index: Tensor, axis: int) -> Tensor:
    return index if index.ndim == axis + 1 else _first_of_rows(index.select(-1, 0), axis)


def _is_repeated_after(index: Traced, axis: int) -> bool:
    node, later = index.value.producer, index.ndim - 1 - axis
    return bool(later and node and isinstance(node.op, Expand) and all(map(is_unit, node.given[0].shape[-later:])))


def _scatter(adds: bool, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    """Only with an index for each of x's rows along `dim`."""
    updates = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    decline_if(not x.ndim or not x.ndim == index.ndim == updates.ndim)
    for axis, size in enumerate(index.shape):
        updates = updates.narrow(axis, 0, size)
    dim = axis_of(x, dim)
    return apply(Scatter(adds), *(each.movedim(dim, -1) for each in (x, index, updates))).movedim(-1, dim)


row("scatter.src scatter.value")(partial(_scatter, False))
row("scatter_add")(partial(_scatter, True))


@row("index.Tensor")
def _index(x: Tensor, indices: Sequence[Traced | None]) -> Tensor:
    given = {axis: index for axis, index in enumerate(_without_masks(x, indices)) if index is not None}
    decline_if(not given or max(given) >= x.ndim)
    decline_if(any(index.dtype not in (torch.int32, torch.int64) for index in given.values()))
    # Indices that stand apart put their axes first, as in numpy.
    axes, sizes = list(given), [x.shape[axis] for axis in given]
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    x = x.movedim(axes, list(range(first, first + len(axes))))
    if (box := _box(x, first, list(given.values()))) is not None:
        return box
    x = x.reshape(*x.shape[:first], math.prod(sizes), *x.shape[first + len(axes) :])
    return apply(Gather(first), x, _flat_index([index.long() for index in given.values()], sizes))


def _box(x: Tensor, first: int, indices: Sequence[Tensor]) -> Tensor | None:
    """A slice, if the indices of the axes from `first` on are ranges, along axes of their own and in that order."""
    ranges = list(filter(None, map(range_of, indices)))
    axes = [found.axis for found in ranges if found.axis is not None]
    if len(ranges) < len(indices) or axes != sorted(set(axes)):
        return None
    shape = [1] * max(index.ndim for index in indices)
    for axis, found in enumerate(ranges, first):
        if found.start < 0 or found.start + found.size > x.shape[axis]:
            return None
        x = x.narrow(axis, found.start, found.size)
        if found.axis is not None:
            shape[found.axis] = found.size
    return x.reshape((*x.shape[:first], *shape, *x.shape[first + len(ranges) :]))


def _without_masks(x: Tensor, indices: Sequence[Traced | None]) -> list[Tensor | None]:
    """A captured mask stands for the places where it is set. Any other would decide the result's shape."""
    result: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype != torch.bool or index.source is None:
            result.append(index)
        else:
            decline_if(index.shape != x.shape[len(result) : len(result) + index.ndim])
            result += index.source.nonzero().unbind(1)
    return result


def _flat_index(indices: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Negative indices count from the end. One that is out of range must not pass for a place in the next row."""
    flat, *rest = (torch.where(index < 0, index + size, index) for index, size in zip(indices, sizes, strict=True))
    flat = torch.where(flat < sizes[0], flat.clamp(min=-1), -1) if rest else flat
    for index, size in zip(rest, sizes[1:], strict=True):
        flat = torch.where((index > -1) & (index < size) & (flat > -1), flat * size + index, -1)
    return flat


@row("index_put")
def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """Only `x[mask] = number`, which is a choice."""
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or mask.dtype != torch.bool or mask.shape != x.shape[: mask.ndim]:
        raise Declined
    decline_if(accumulate or values.ndim or values.dtype != x.dtype)
    return torch.where(mask.reshape((*mask.shape, *[1] * (x.ndim - mask.ndim))), values, x)
