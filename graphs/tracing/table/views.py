"""Views, and the operators that only move values."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.graphs.ir.symbol_node import larger, smaller
from atb_py.graphs.tracing.table.rows import apply, axis_of, decline_if, row
from atb_py.graphs.tracing.traced import Traced, record
from atb_py.ops.base import checks as check
from atb_py.ops.movement.as_strided import Strided, Windows
from atb_py.ops.movement.concat import Concat
from atb_py.ops.movement.reshape import Expand, Reshape
from atb_py.ops.movement.slice import Narrow
from atb_py.ops.movement.split import Split
from atb_py.ops.movement.transpose import Transpose
from atb_py.tiling.base.spec import TensorSpec

_END = 2**63 - 1

row("alias detach lift_fresh")(lambda x: x)
row("contiguous")(lambda x, memory_format=torch.contiguous_format: x.contiguous(memory_format))
row("sym_size.int")(lambda x, dim: x.shape[dim])
row("sym_numel")(lambda x: x.numel())


@row("view reshape _unsafe_view")
def _reshape(x: Traced, shape: Sequence[int]) -> Tensor:
    result = apply(Reshape(tuple(shape)), x)
    x.tracer.aliases.note_may_copy(result.value)
    return result


@row("flatten.using_ints")
def _flatten(x: Traced, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Torch's own would compare each size with 1, and so trace a batch of one apart."""
    first, last = axis_of(x, start_dim), axis_of(x, end_dim)
    decline_if(first > last)
    return _reshape(x, (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))


@row("unflatten.int")
def _unflatten(x: Traced, dim: int, sizes: Sequence[int]) -> Tensor:
    axis = check.axis("dim", dim, x.ndim)
    decline_if(not sizes)
    [part] = Reshape(tuple(sizes)).infer(TensorSpec([x.shape[axis]], x.dtype))
    return _reshape(x, (*x.shape[:axis], *part.shape, *x.shape[axis + 1 :]))


@row("unsqueeze")
def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    axis = check.axis("dim", dim, x.ndim + 1)
    return apply(Reshape((*x.shape[:axis], 1, *x.shape[axis:])), x)


@row("squeeze squeeze.dim squeeze.dims")
def _squeeze(x: Tensor, dim: Any = None) -> Tensor:
    axes = range(x.ndim) if dim is None else [axis_of(x, each) for each in (dim if isinstance(dim, list) else [dim])]
    return apply(Reshape(tuple(size for axis, size in enumerate(x.shape) if axis not in axes or size != 1)), x)


@row("expand")
def _expand(x: Tensor, size: Sequence[int], *, implicit: bool = False) -> Tensor:
    kept = [x.shape[i] if i >= -x.ndim and n == -1 else n for i, n in enumerate(size, -len(size))]
    return apply(Expand(tuple(kept)), x)


@row("permute")
def _permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    return apply(Transpose(tuple(dims)), x)


@row("transpose.int")
def _transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    return x if axis_of(x, dim0) == axis_of(x, dim1) else apply(Transpose.swapping(x.ndim, dim0, dim1), x)


@row("t")
def _t(x: Tensor) -> Tensor:
    expect(x.ndim <= 2, "t: input", "at most 2 axes", list(x.shape))
    return _transpose(x, 0, -1)


@row("select.int")
def _select(x: Tensor, dim: int, index: int) -> Tensor:
    axis = check.axis("dim", dim, x.ndim)
    return _squeeze(apply(Narrow(axis, index + x.shape[axis] if index < 0 else index, 1), x), axis)


@row("slice.Tensor")
def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    axis = check.axis("dim", dim, x.ndim)
    extent = x.shape[axis]
    expect(step > 0, "step", "at least 1", step)

    def bound(value: Any) -> Any:
        return larger(value + extent, 0) if value < 0 else smaller(value, extent)

    start, end = bound(start or 0), bound(_END if end is None else end)
    return apply(Narrow(axis, start, (larger(end - start, 0) + step - 1) // step, step), x)


@row("split_with_sizes")
def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Traced]:
    return record(Split(tuple(sizes), dim), x)


@row("split.Tensor")
def _split(x: Tensor, size: int, dim: int = 0) -> list[Traced]:
    extent = x.shape[check.axis("dim", dim, x.ndim)]
    expect(size > 0 or extent == 0, "split_size", "at least 1", size)
    sizes = [min(size, extent - start) for start in range(0, extent, size or 1)]
    return _split_with_sizes(x, sizes or [0], dim)


@row("unbind.int")
def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [_select(x, dim, i) for i in range(x.shape[check.axis("dim", dim, x.ndim)])]


@row("unfold")
def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    decline_if(not x.ndim)
    return apply(Windows(axis_of(x, dimension), size, step), x)


@row("as_strided")
def _as_strided(x: Traced, size: Sequence[int], stride: Sequence[int], storage_offset: Any = None) -> Tensor:
    """Strides count in memory, so only a whole tensor that is surely contiguous will do."""
    plain = x.tracer.is_plainly_contiguous(x.value) and not (storage_offset is not None and not x.value.producer)
    expect(plain, "as_strided: input", "a contiguous tensor of its own; add .clone()", "one that may be a view")
    return apply(Strided(tuple(size), tuple(stride), storage_offset or 0), x)


@row("cat")
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = reduce(torch.promote_types, [x.dtype for x in tensors])
    # Torch lets a tensor of shape [0] join any others.
    parts = [x.to(dtype) for x in tensors if x.ndim != 1 or x.shape[0] != 0] or [tensors[0].to(dtype)]
    return parts[0] if len(parts) == 1 and parts[0].ndim else apply(Concat(dim, len(parts)), *parts)


@row("stack")
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    decline_if(any(x.shape != tensors[0].shape for x in tensors))
    return _cat([x.unsqueeze(dim) for x in tensors], dim)


@row("roll")
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims and len(shifts) == 1:
        return _roll(x.flatten(), shifts, [0]).reshape(x.shape)
    decline_if(not dims or len(shifts) != len(dims))
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[check.axis("dims", dim, x.ndim)]
        shift = shift if -size <= shift <= size else shift % size if size else 0
        start = size - shift if shift > 0 else -shift
        x = torch.cat([x.narrow(dim, start, size - start), x.narrow(dim, 0, start)], dim)
    return x


@row("repeat")
def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    decline_if(len(repeats) < x.ndim)
    x = x.reshape((*[1] * (len(repeats) - x.ndim), *x.shape))
    for axis, count in enumerate(repeats):
        if not (type(count) is int and count == 1):
            before, (size, *after) = x.shape[:axis], x.shape[axis:]
            x = x.unsqueeze(axis).expand(*before, count, size, *after).reshape(*before, count * size, *after)
    return x


@row("constant_pad_nd")
def _pad(x: Tensor, pad: Sequence[int], value: Any = 0) -> Tensor:
    decline_if(len(pad) % 2 or len(pad) > 2 * x.ndim)
    for axis, before, after in zip(range(x.ndim - 1, -1, -1), pad[::2], pad[1::2], strict=False):
        if before < 0 or after < 0:
            start, cut = max(-before, 0), max(-after, 0)
            x = apply(Narrow(axis, start, x.shape[axis] - start - cut), x)
        sides = [
            x.new_full((*x.shape[:axis], n, *x.shape[axis + 1 :]), value) if n > 0 else None for n in (before, after)
        ]
        x = torch.cat([part for part in (sides[0], x, sides[1]) if part is not None], axis)
    return x
