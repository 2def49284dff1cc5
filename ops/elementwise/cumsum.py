"""Cumsum: running sums along one axis."""

from dataclasses import dataclass

import torch
from pydantic import Field

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op, wide
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.elementwise.reduce import launch_along
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.elementwise.reduce import ReduceTiling, Reduction


class CumsumParam(Param):
    """x -> the same shape. As in ATB, neither `exclusive` nor `reverse` can be set.

    >>> atb.Operation(atb.CumsumParam(axes=[0])).forward([ones(3)])
    [tensor([1., 2., 3.])]
    """

    axes: list[int] = Field(default_factory=list)
    exclusive: bool = False
    reverse: bool = False

    def _bind(self) -> Binding:
        self._only_default("exclusive", "reverse")
        expect(len(self.axes) == 1, "axes", "one axis", self.axes)
        return Binding(Cumsum(self.axes[0]), Cumsum.inputs)


@dataclass(frozen=True)
class Cumsum(Op):
    inputs = ("x",)
    kernel = ReduceTiling

    axis: int

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check.dtypes([*FLOATS, DType.INT32, DType.INT64], x=x)
        check.axis("axes", self.axis, x.rank)
        return [x]

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [(wide(x) if x.is_floating_point() else x).cumsum(self.axis)]

    def lower(self, emit: Lowering, x: View, out: View) -> None:
        launch_along(emit, Reduction.CUMSUM, [self.axis % x.rank], x, out)
