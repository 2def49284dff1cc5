"""Quantize: activations as Q16, for an int8 weight. Only the planner makes it."""

import math
from dataclasses import dataclass

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base.op import Op
from atb_py.tiling.base.spec import Q16_GROUP, Q16_GROUP_BYTES, DType, Shape, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.linear.quantize import QuantizeTiling


def quantized_spec(shape: Shape) -> TensorSpec:
    *leading, width = shape
    expect(width % Q16_GROUP == 0, "quantized rows", f"whole groups of {Q16_GROUP}", width)
    return TensorSpec((*leading, width // Q16_GROUP * Q16_GROUP_BYTES), DType.Q16)


@dataclass(frozen=True, kw_only=True)
class Quantizing(Op):
    """An op whose kernel can write its first output as Q16, and so spare a Quantize."""

    quantized: bool = False

    def first_output(self, shape: Shape, dtype: DType) -> TensorSpec:
        return quantized_spec(shape) if self.quantized else TensorSpec(shape, dtype)


@dataclass(frozen=True)
class Quantize(Op):
    inputs = ("x",)
    kernel = QuantizeTiling

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [quantized_spec(x.shape)]

    def lower(self, emit: Lowering, x: View, out: View) -> None:
        rows = math.prod(x.shape[:-1])
        emit.launch(QuantizeTiling(x=emit.rows(x, rows, x.shape[-1]), out=emit.rows(out, rows, out.shape[-1])))
