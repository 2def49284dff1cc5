"""Concat: joins tensors along one axis."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, unit_call
from atb_py.ops.base.op import Op
from atb_py.ops.base.param import Binding, Param
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View, is_unit
from atb_py.tiling.movement.strided_copy import StridedCopyTiling


class ConcatParam(Param):
    """x0, x1 -> the two, joined.

    >>> atb.Operation(atb.ConcatParam(concat_dim=0)).forward([ones(2), zeros(1)])
    [tensor([1., 1., 0.])]
    """

    concat_dim: int = 0

    def _bind(self) -> Binding:
        op = Concat(self.concat_dim, 2)
        return Binding(op, op.input_names)


@dataclass(frozen=True)
class Concat(Op):
    kernel = StridedCopyTiling
    only_enqueues = True

    axis: int
    count: int

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(f"x{i}" for i in range(self.count))

    def infer(self, *parts: TensorSpec) -> list[TensorSpec]:
        expect(parts, "tensors", "at least one", "none")
        first = parts[0]
        axis = check.axis("concat_dim", self.axis, first.rank)
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for name, part in zip(self.input_names, parts, strict=True):
            check.dtypes([first.dtype], **{name: part})
            check.shape(name, part, *before, "any", *after)
        return [TensorSpec((*before, sum(part.shape[axis] for part in parts), *after), first.dtype)]

    def reference(self, *parts: Tensor) -> list[Tensor]:
        return [torch.cat(parts, self.axis)]

    def can_write(self, out: View) -> bool:
        return is_unit(out.strides[-1])

    def lower(self, emit: Lowering, *views: View) -> None:
        *parts, out = views
        start = 0
        for part in parts:
            if part.buffer is not out.buffer:  # or its producer has written it there
                emit.copy(part, out.narrow(self.axis, start, part.shape[self.axis]))
            start += part.shape[self.axis]


@unit_call()
def concat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Call[Tensor]:
    """Joins tensors of one dtype, whose shapes differ only along `dim`.

    >>> atb.concat([ones(2, 3), ones(2, 4)], dim=1).shape
    torch.Size([2, 7])
    """
    return Call(Concat, *tensors, out=out, axis=dim, count=len(tensors))
