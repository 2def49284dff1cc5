"""Softmax over one axis, or jointly over neighbouring ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field
from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, unit_call
from atb_py.ops.base.op import Op, wide
from atb_py.ops.base.param import Binding, Param
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View, is_unit
from atb_py.tiling.norms.softmax import SoftmaxTiling


class SoftmaxParam(Param):
    """x -> the same shape.

    >>> atb.Operation(atb.SoftmaxParam(axes=[-1])).forward([tensor([1.0, 3.0]).log()])
    [tensor([0.2500, 0.7500])]
    """

    axes: list[int] = Field(default_factory=list)

    def _bind(self) -> Binding:
        expect(self.axes, "axes", "at least one axis", self.axes)
        return Binding(Softmax(tuple(self.axes)), Softmax.inputs)


@dataclass(frozen=True)
class Softmax(Op):
    inputs = ("x",)
    kernel = SoftmaxTiling

    axes: tuple[int, ...]

    def _sizes(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """The counts of values before, within and after the axes."""
        axes = [check.axis("axes", axis, len(shape)) for axis in self.axes]
        expect(axes and axes == list(range(axes[0], axes[-1] + 1)), "axes", "consecutive axes", list(self.axes))
        first, end = axes[0], axes[-1] + 1
        return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check.floats(x=x)
        self._sizes(x.shape)
        return [x]

    def reference(self, x: Tensor) -> list[Tensor]:
        return [wide(x).reshape(self._sizes(x.shape)).softmax(1).reshape(x.shape)]

    def lower(self, emit: Lowering, x: View, out: View) -> None:
        outer, width, inner = self._sizes(x.shape)
        x, out = (emit.reshape(view, outer, width, inner).permute(0, 2, 1) for view in (x, out))
        result = out if is_unit(inner) else emit.temporary(out)
        rows = outer * inner
        emit.launch(SoftmaxTiling(x=emit.rows(x, rows, width), out=emit.rows(result, rows, width)))
        if result is not out:
            emit.copy(result, out)


@unit_call()
def softmax(x: Tensor, dim: int | Sequence[int] = -1, *, out: Tensor | None = None) -> Call[Tensor]:
    """The softmax of x over one axis, or jointly over consecutive ones. It keeps its shape.

    >>> atb.softmax(tensor([1.0, 3.0]).log())
    tensor([0.2500, 0.7500])
    """
    return Call(Softmax, x, out=out, axes=tuple(dim) if isinstance(dim, Sequence) else (dim,))
