"""Reduce: the maximum, minimum or sum over some axes."""

from dataclasses import dataclass

import torch
from pydantic import Field

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op, wide
from atb_py.ops.base.param import Binding, Choice, Param, unsupported
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec


class ReduceParam(Param):
    """x -> x without the axes in `axis`."""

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
        return Binding(Reduce(self.reduce_type, tuple(self.axis)), Reduce.inputs)


@dataclass(frozen=True)
class Reduce(Op):
    inputs = ("x",)

    kind: ReduceParam.ReduceType
    axes: tuple[int, ...]

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check.dtypes([*FLOATS, DType.INT32, DType.INT64], x=x)
        axes = {check.axis("axis", axis, x.rank) for axis in self.axes}
        expect(len(axes) == len(self.axes), "axis", "distinct axes", list(self.axes))
        if self.kind != ReduceParam.ReduceType.REDUCE_SUM:
            expect(all(x.shape[axis] > 0 for axis in axes), "x", f"values along the axes {list(self.axes)}", x)
        return [TensorSpec([size for axis, size in enumerate(x.shape) if axis not in axes], x.dtype)]

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        if self.kind == ReduceParam.ReduceType.REDUCE_SUM:
            return [(wide(x) if x.is_floating_point() else x).sum(self.axes)]
        return [x.amax(self.axes) if self.kind == ReduceParam.ReduceType.REDUCE_MAX else x.amin(self.axes)]
