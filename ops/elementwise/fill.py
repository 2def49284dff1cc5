"""Fill: one value, under a mask or throughout."""

from dataclasses import dataclass

import torch
from pydantic import Field

from atb_py.errors import expect
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Op, Value
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.elementwise.where import FLAGS, NUMBERS, Where
from atb_py.ops.movement.reshape import Expand
from atb_py.tiling.base.spec import FLOATS, DType, Shape, TensorSpec


class FillParam(Param):
    """x, mask -> x with `value[0]` where the mask is set. Without a mask: no inputs -> float16 of shape `out_dim`.

    >>> atb.Operation(atb.FillParam(with_mask=True, value=[9])).forward([ones(2), tensor([True, False])])
    [tensor([9., 1.])]
    """

    with_mask: bool = True
    value: list[float] = Field(default_factory=list)
    out_dim: list[int] = Field(default_factory=list)

    def _bind(self) -> Binding:
        expect(len(self.value) == 1, "value", "one value", self.value)
        if self.with_mask:
            return Binding(MaskedFill(self.value[0]), MaskedFill.inputs)
        expect(self.out_dim and min(self.out_dim) >= 0, "out_dim", "one or more sizes of at least 0", self.out_dim)
        return Binding(Fill(self.value[0], tuple(self.out_dim)), ())


@dataclass(frozen=True)
class MaskedFill(Composed):
    inputs = ("x", "mask")

    value: float

    def compose(self, emit: Emitter, x: Value, mask: Value) -> list[Value]:
        check.dtypes(NUMBERS, x=x.spec)
        check.dtypes(FLAGS, mask=mask.spec)
        check.broadcasts("mask", mask.spec, x.shape)
        return emit(Where(), mask, *emit(Scalar(self.value, x.dtype)), x)


@dataclass(frozen=True)
class Fill(Composed):
    inputs = ()

    value: float
    shape: Shape

    def compose(self, emit: Emitter) -> list[Value]:
        return emit(Expand(self.shape), *emit(Scalar(self.value, DType.FLOAT16)))


@dataclass(frozen=True)
class Scalar(Op):
    """One number, which planning makes a constant."""

    inputs = ()

    value: float
    dtype: DType

    def infer(self) -> list[TensorSpec]:
        if self.dtype not in FLOATS:
            limits = torch.iinfo(TORCH_DTYPES[self.dtype])
            expect(limits.min <= self.value <= limits.max, "value", f"a number that {self.dtype} holds", self.value)
        return [TensorSpec((), self.dtype)]

    def reference(self) -> list[torch.Tensor]:
        return [torch.tensor(self.value, dtype=torch.float64, device="cpu").to(TORCH_DTYPES[self.dtype])]
