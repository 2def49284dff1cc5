"""SwiGLU, over a tensor that holds the gate and the up side by side."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, unit_call
from atb_py.ops.base.op import Op, wide
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.elementwise.swiglu import SwigluTiling


@dataclass(frozen=True)
class Swiglu(Op):
    inputs = ("x",)
    kernel = SwigluTiling

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check.floats(x=x)
        expect(x.rank and x.shape[-1] % 2 == 0, "x", "an even last axis: gate, then up", x)
        return [TensorSpec((*x.shape[:-1], x.shape[-1] // 2), x.dtype)]

    def reference(self, x: Tensor) -> list[Tensor]:
        gate, up = wide(x).tensor_split(2, -1)
        return [torch.nn.functional.silu(gate) * up]

    def lower(self, emit: Lowering, x: View, out: View) -> None:
        rows, width = math.prod(out.shape[:-1]), out.shape[-1]
        emit.launch(SwigluTiling(x=emit.rows(x, rows, 2 * width), out=emit.rows(out, rows, width)))


@dataclass(frozen=True)
class SwigluBackward(Op):
    inputs = ("dy", "x")

    def infer(self, dy: TensorSpec, x: TensorSpec) -> list[TensorSpec]:
        check.floats(dy=dy)
        check.shape("dy", dy, *Swiglu().infer(x)[0].shape)
        return [x]

    def reference(self, dy: Tensor, x: Tensor) -> list[Tensor]:
        gate, up = wide(x).tensor_split(2, -1)
        sigmoid = gate.sigmoid()
        return [torch.cat([up * sigmoid * (1 + gate * (1 - sigmoid)) * dy, gate * sigmoid * dy], -1)]


@unit_call()
def swiglu(x: Tensor, *, out: Tensor | None = None) -> Call[Tensor]:
    """silu(gate) * up, where gate and up are the halves of the last axis."""
    return Call(Swiglu, x, out=out)
