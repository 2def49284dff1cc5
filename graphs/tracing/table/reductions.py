"""Operators that reduce, or run along, some axes."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from atb_py.graphs.tracing.table.rows import apply, axis_of, decline_if, row
from atb_py.graphs.tracing.traced import record
from atb_py.ops.elementwise.cumsum import Cumsum
from atb_py.ops.elementwise.reduce import Reduce
from atb_py.ops.norms.softmax import Softmax
from atb_py.ops.sampling.sort import Sort
from atb_py.tiling.base.spec import DType
from atb_py.tiling.elementwise.reduce import Reduction


def _axes(x: Tensor, dim: Any) -> tuple[int, ...]:
    """No axes at all stand for every axis."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    axes = tuple(sorted(axis_of(x, each) for each in dims))
    return axes if x.ndim else ()


def _reduce(kind: Reduction, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return apply(Reduce(kind, _axes(x, dim), keepdim), x)


def _summed(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Torch sums integers in 64 bits."""
    return x.to(dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64))


@row("sum sum.dim_IntList")
def _sum(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return _reduce(Reduction.SUM, _summed(x, dtype), dim, keepdim)


@row("mean mean.dim")
def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return _reduce(Reduction.MEAN, x.to(dtype or x.dtype), dim, keepdim)


@row("cumsum")
def _cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return apply(Cumsum(axis_of(x, dim)), _summed(x, dtype)) if x.ndim else _sum(x, dim, dtype=dtype)


def _extreme(kinds: tuple[Reduction, Reduction], x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    return tuple(_reduce(kind, x, dim, keepdim) for kind in kinds)


def _quantifier(every: bool, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    decline_if(x.dtype == torch.uint8 or dim == [] or not x.numel())
    return _reduce(Reduction.MIN if every else Reduction.MAX, x.bool(), dim, keepdim)


row("amax max")(partial(_reduce, Reduction.MAX))
row("amin min")(partial(_reduce, Reduction.MIN))
row("argmax")(partial(_reduce, Reduction.ARGMAX))
row("argmin")(partial(_reduce, Reduction.ARGMIN))
row("max.dim")(partial(_extreme, (Reduction.MAX, Reduction.ARGMAX)))
row("min.dim")(partial(_extreme, (Reduction.MIN, Reduction.ARGMIN)))
row("all all.dim all.dims")(partial(_quantifier, True))
row("any any.dim any.dims")(partial(_quantifier, False))


@row("topk")
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, ...]:
    """Always in descending order, and of equal values the first comes first. Torch promises nothing else."""
    decline_if(not largest or not x.ndim or k < 1)
    axis = axis_of(x, dim)
    return tuple(part.movedim(-1, axis) for part in record(Sort(k, DType.INT64), x.movedim(axis, -1)))


@row("var_mean.correction")
def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    decline_if(x.dtype not in (torch.float32, torch.float16, torch.bfloat16))
    mean = _mean(x.float(), dim, keepdim=True)
    count = math.prod(x.shape[axis] for axis in _axes(x, dim)) - (1 if correction is None else correction)
    variance = _sum((x.float() - mean).square(), dim, keepdim) / (count if count > 0 else 0)
    return variance.to(x.dtype), mean.reshape(variance.shape).to(x.dtype)


row("var.correction")(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])


@row("linalg_vector_norm")
def _norm(x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    decline_if(ord not in (1, 2) or dtype or x.dtype not in (torch.float32, torch.float16, torch.bfloat16))
    total = _sum(x.float().square() if ord == 2 else x.float().abs(), dim, keepdim)
    return (total.sqrt() if ord == 2 else total).to(x.dtype)


@row("_softmax")
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return apply(Softmax((dim,)), x.float() if half_to_float else x)
