"""AsStrided: a tensor's values, read with other sizes and strides."""

from dataclasses import dataclass

import torch
from pydantic import Field

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base.op import Op, ViewOp
from atb_py.ops.base.param import Binding, Param
from atb_py.tiling.base.spec import Shape, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.movement.strided_copy import StridedCopyTiling


class AsStridedParam(Param):
    """x -> a copy of shape `size`. The strides and `offset[0]` count the values of x in order, whatever its layout.

    >>> atb.Operation(atb.AsStridedParam(size=[2], stride=[2], offset=[1])).forward([torch.arange(4.0)])
    [tensor([1., 3.])]
    """

    size: list[int] = Field(default_factory=list)
    stride: list[int] = Field(default_factory=list)
    offset: list[int] = Field(default_factory=list)

    def _bind(self) -> Binding:
        expect(len(self.stride) == len(self.size), "stride", f"a value for each of {self.size}", self.stride)
        expect(len(self.offset) == 1, "offset", "one value", self.offset)
        for name, values in self:
            expect(min(values, default=0) >= 0, name, "values of at least 0", values)
        return Binding(AsStrided(tuple(self.size), tuple(self.stride), self.offset[0]), AsStrided.inputs)


@dataclass(frozen=True)
class AsStrided(Op):
    inputs = ("x",)
    kernel = StridedCopyTiling

    shape: Shape
    strides: Shape
    offset: int

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        extent = TensorSpec(self.shape, x.dtype, self.strides).extent // x.dtype.itemsize
        needed = self.offset + extent
        expect(needed <= x.numel, "x", f"the {needed} values that size, stride and offset reach", x)
        return [TensorSpec(self.shape, x.dtype)]

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [
            x.flatten().clone(memory_format=torch.contiguous_format).as_strided(self.shape, self.strides, self.offset)
        ]

    def lower(self, emit: Lowering, x: View, out: View) -> None:
        emit.copy(emit.rows(x, x.numel).strided(self.shape, self.strides, self.offset), out)


@dataclass(frozen=True)
class Strided(ViewOp):
    """The same as a view, which only tracing makes."""

    shape: Shape
    strides: Shape
    offset: int

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        expect(min([*self.shape, *self.strides, self.offset]) >= 0, "as_strided", "no negative number", self)
        return AsStrided(self.shape, self.strides, self.offset).infer(x)

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        x = x.contiguous()
        return [x.as_strided(self.shape, self.strides, x.storage_offset() + self.offset)]

    def restride(self, x: View) -> View | None:
        return x.strided(self.shape, self.strides, self.offset) if x.is_dense else None


@dataclass(frozen=True)
class Windows(ViewOp):
    """Torch's unfold: `axis` counts windows that begin `step` apart, and a new last axis runs through each."""

    axis: int
    size: int
    step: int

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        shape = list(x.shape)
        expect(0 <= self.size <= shape[self.axis] and self.step > 0, "x", f"room for windows of {self.size}", x)
        shape[self.axis] = (shape[self.axis] - self.size) // self.step + 1
        return [TensorSpec((*shape, self.size), x.dtype)]

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [x.unfold(self.axis, int(self.size), int(self.step))]

    def restride(self, x: View) -> View | None:
        strides = [stride * self.step if axis == self.axis else stride for axis, stride in enumerate(x.strides)]
        return x.strided(self.infer(x)[0].shape, (*strides, x.strides[self.axis]))
