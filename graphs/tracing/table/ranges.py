"""Knows a tensor for a run of consecutive integers. Libraries build their masks by indexing with those."""

from typing import NamedTuple

import torch

from atb_py.graphs.ir.graph import Value
from atb_py.graphs.tracing.traced import Traced
from atb_py.ops.elementwise.arange import Arange
from atb_py.ops.elementwise.elementwise import with_scalar
from atb_py.ops.movement.copy import Copy
from atb_py.ops.movement.reshape import Reshape
from atb_py.tiling.base.view import is_unit
from atb_py.tiling.elementwise.elementwise import Opcode


class Range(NamedTuple):
    start: int
    size: int
    axis: int | None  # counted from the end; None for a single number


def range_of(x: object) -> Range | None:
    if not isinstance(x, Traced) or x.dtype != torch.int64:
        return None
    axes = [axis - x.ndim for axis, size in enumerate(x.shape) if not is_unit(size)]
    if len(axes) > 1 or not x.numel():
        return None
    if x.source is not None and x.tracer.captures.is_made(x.source):
        start = _start_of_values(x.source.flatten())
    else:
        start = _start_of_node(x.value, x.tracer.written)
    return None if start is None else Range(start, x.numel(), axes[0] if axes else None)


def _start_of_values(values: torch.Tensor) -> int | None:
    start = int(values[0])
    return start if torch.equal(values - start, torch.arange(len(values), device=values.device)) else None


def _start_of_node(value: Value, written: list[Value]) -> int | None:
    while (node := value.producer) and value.root not in written:
        if isinstance(node.op, Arange):
            return node.op.start if is_unit(node.op.step) else None
        if not isinstance(node.op, Reshape | Copy) and node.op != with_scalar(Opcode.ADD, 0):
            break
        [value] = node.given
    return None
