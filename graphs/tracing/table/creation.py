"""Operators that make, copy or cast a tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from atb_py.graphs.ir.sizes import Size
from atb_py.graphs.ir.symbol_node import larger
from atb_py.graphs.tracing.table.promotion import result_type, tensor_of
from atb_py.graphs.tracing.table.rows import apply, decline_if, row
from atb_py.graphs.tracing.tracer import current_tracer
from atb_py.ops.elementwise.arange import Arange
from atb_py.ops.elementwise.elementwise import cast
from atb_py.ops.movement.reshape import Expand
from atb_py.tiling.base.spec import DType


def _dtype(default: torch.dtype, dtype: torch.dtype | None = None, **options: Any) -> torch.dtype:
    """Of the options that all factories take."""
    own, device = current_tracer.get().device, options.get("device")
    decline_if(device not in (None, own, torch.device(own.type)) or options.get("layout") not in (None, torch.strided))
    return dtype or default


def _filled(size: Sequence[int], value: Any, dtype: torch.dtype) -> Tensor:
    value = tensor_of(value) if isinstance(value, Size) else value
    if not isinstance(value, Tensor):
        value = torch.full((), value, dtype=dtype, device=current_tracer.get().device)
    decline_if(value.ndim)
    return apply(Expand(tuple(size)), value.to(dtype))


@row("full")
def _full(size: Sequence[int], value: Any, **options: Any) -> Tensor:
    return _filled(size, value, _dtype(result_type(value, value), **options))


@row("scalar_tensor")
def _scalar(value: Any, **options: Any) -> Tensor:
    return _filled((), value, _dtype(torch.get_default_dtype(), **options))


@row("new_full")
def _new_full(x: Tensor, size: Sequence[int], value: Any, **options: Any) -> Tensor:
    return _filled(size, value, _dtype(x.dtype, **options))


@row("full_like fill.Scalar fill.Tensor")
def _full_like(x: Tensor, value: Any, **options: Any) -> Tensor:
    return _new_full(x, x.shape, value, **options)


def _of(value: float, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args, **options: function(*args, value, **options)


for _name, _value in {"zeros": 0.0, "ones": 1.0, "empty": 0.0}.items():
    row("empty.memory_format" if _name == "empty" else _name)(_of(_value, _full))
    row(f"new_{_name}")(_of(_value, _new_full))
    row(f"{_name}_like")(_of(_value, _full_like))
row("zero")(_of(0, _full_like))


@row("arange arange.start arange.start_step")
def _arange(*bounds: Any, **options: Any) -> Tensor:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    dtype = _dtype(torch.int64, **options)
    if not all(isinstance(n, int | Size) for n in bounds) or dtype == torch.float64:
        return torch.arange(*(int(n) if isinstance(n, Size) else n for n in (start, end, step)), **options)
    decline_if(step == 0 or (end - start) * step < 0)
    return apply(Arange(start, larger(-((start - end) // step), 0), step)).to(dtype)


@row("clone lift_fresh_copy")
def _clone(x: Tensor, **_: Any) -> Tensor:
    return x  # every row's result is given memory of its own


@row("_to_copy")
def _to(x: Tensor, **options: Any) -> Tensor:
    dtype = _dtype(x.dtype, **options)
    return x if dtype == x.dtype else apply(cast(DType.of(dtype)), x)


@row("copy")
def _copy(x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    return source.to(x.dtype).expand(x.shape) if isinstance(source, Tensor) else _full_like(x, source)


@row("_assert_tensor_metadata")
def _assert_metadata(x: Tensor, size: Any = None, stride: Any = None, dtype: Any = None, **_: Any) -> None:
    """An exported program states what it was traced with."""
    decline_if(dtype not in (None, x.dtype) or (size is not None and list(size) != list(x.shape)))
