"""Reduce: sums, means, extremes and their places, over some axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from pydantic import Field

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op, wide
from atb_py.ops.base.param import Binding, Choice, Param, unsupported
from atb_py.ops.elementwise.elementwise import REAL
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.elementwise.reduce import ReduceTiling, Reduction


class ReduceParam(Param):
    """x -> x without the axes in `axis`.

    >>> atb.Operation(atb.ReduceParam("reduce_sum", axis=[1])).forward([ones(2, 3)])
    [tensor([3., 3.])]
    """

    class ReduceType(Choice):
        REDUCE_UNDEFINED = 0
        REDUCE_MAX = 1
        REDUCE_MIN = 2
        REDUCE_SUM = 3

    reduce_type: ReduceType = ReduceType.REDUCE_UNDEFINED
    axis: list[int] = Field(default_factory=list)

    def _bind(self) -> Binding:
        if not self.reduce_type:
            raise unsupported("reduce_type", self.reduce_type)
        expect(self.axis, "axis", "at least one axis", self.axis)
        return Binding(
            Reduce(Reduction[self.reduce_type.name.removeprefix("REDUCE_")], tuple(self.axis)), Reduce.inputs
        )


@dataclass(frozen=True)
class Reduce(Op):
    inputs = ("x",)
    kernel = ReduceTiling
    only_enqueues = True

    kind: Reduction
    axes: tuple[int, ...]
    keep: bool = False  # the axes stay, with a size of 1

    @property
    def name(self) -> str:
        return "Mean" if self.kind == Reduction.MEAN else "Reduce"

    def _axes(self, rank: int) -> list[int]:
        return sorted({check.axis("axis", axis, rank) for axis in self.axes})

    def _shape(self, shape: Sequence[int]) -> list[int]:
        axes = self._axes(len(shape))
        return [1 if axis in axes else size for axis, size in enumerate(shape) if self.keep or axis not in axes]

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check.dtypes(FLOATS if self.kind == Reduction.MEAN else REAL, x=x)
        axes = self._axes(x.rank)
        expect(len(axes) == len(self.axes), "axis", "distinct axes", list(self.axes))
        if self.kind >= Reduction.MAX:
            expect(all(x.shape[axis] > 0 for axis in axes), "x", f"values along the axes {list(self.axes)}", x)
        return [TensorSpec(self._shape(x.shape), DType.INT64 if self.kind >= Reduction.ARGMAX else x.dtype)]

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        axes, shape = self._axes(x.dim()), self._shape(x.shape)
        rows = (wide(x) if x.is_floating_point() else x.long()).movedim(axes, list(range(-len(axes), 0)))
        rows = rows.reshape(math.prod(shape), math.prod(x.shape[axis] for axis in axes))
        name = self.kind.name.lower()
        return [getattr(rows, {"max": "amax", "min": "amin"}.get(name, name))(1).reshape(shape)]

    def lower(self, emit: Lowering, x: View, out: View) -> None:
        launch_along(emit, self.kind, self._axes(x.rank), x, out)


def launch_along(emit: Lowering, kind: Reduction, axes: list[int], x: View, out: View) -> None:
    """Brings the axes together, where the last of them stands."""
    end = axes[-1] + 1 if axes else x.rank
    groups = [axis for axis in range(end) if axis not in axes], axes, list(range(end, x.rank))
    outer, extent, inner = (math.prod(x.shape[axis] for axis in group) for group in groups)
    x = x.permute(*chain(*groups))
    x = (
        emit.reshape(emit.rows(x, outer, extent), outer, extent, 1)
        if inner == 1
        else emit.rows(x, outer, extent, inner)
    )
    out = emit.reshape(out, outer, extent if kind == Reduction.CUMSUM else 1, inner)
    emit.launch(ReduceTiling(x=x, out=out, kind=kind))
