"""Data movement. Inside a graph, a split, a slice and a transpose are views, and cost nothing."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from atb_py.graphs.running.units import call
from atb_py.ops.movement.concat import Concat
from atb_py.ops.movement.gather import Gather
from atb_py.ops.movement.slice import Slice
from atb_py.ops.movement.split import Split
from atb_py.ops.movement.transpose import Transpose


def _frozen(values: Any) -> Any:
    return tuple(values) if isinstance(values, Sequence) else values


def gather(x: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Takes entries along `axis`, as numpy.take does. The first `batch_dims` axes are shared with the indices."""
    return call((Gather, axis, batch_dims), (x, indices), out)[0]


def split(
    x: Tensor, parts: int | Sequence[int], dim: int = 0, *, out: Sequence[Tensor] | None = None
) -> tuple[Tensor, ...]:
    """Into a number of equal parts, or into parts of the given sizes."""
    return tuple(call((Split, _frozen(parts), dim), (x,), out))


def concat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Joins tensors of one dtype."""
    return call((Concat, dim, len(tensors)), tensors, out)[0]


def transpose(x: Tensor, perm: Sequence[int], *, out: Tensor | None = None) -> Tensor:
    """x.permute(perm), made contiguous."""
    return call((Transpose, _frozen(perm)), (x,), out)[0]


def slice(x: Tensor, offsets: Sequence[int], size: Sequence[int], *, out: Tensor | None = None) -> Tensor:
    """A box. A negative offset counts from the end, and a size of -1 runs to the end."""
    return call((Slice, _frozen(offsets), _frozen(size)), (x,), out)[0]
