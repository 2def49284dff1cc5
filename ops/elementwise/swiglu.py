"""SwiGLU, over a tensor that holds the gate and the up side by side."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, unit_call
from atb_py.ops.base.op import Composed, Emitter, Op, Value, wide
from atb_py.ops.elementwise.elementwise import plain
from atb_py.ops.movement.concat import Concat
from atb_py.ops.movement.views import columns
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.elementwise.elementwise import Opcode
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
class SwigluBackward(Composed):
    """With s = sigmoid(gate), the gate gets dy * up * s * (1 + gate * (1 - s)), and the up dy * silu(gate)."""

    inputs = ("dy", "x")

    def compose(self, emit: Emitter, dy: Value, x: Value) -> list[Value]:
        check.floats(dy=dy.spec)
        check.shape("dy", dy.spec, *Swiglu().infer(x.spec)[0].shape)
        gate, up = columns(emit, x, dy.shape[-1], dy.shape[-1])

        def of(opcode: Opcode, *operands: Value, dtype: DType = DType.FLOAT32) -> Any:
            return emit(plain(opcode, dtype), *operands)[0]

        s, silu = of(Opcode.SIGMOID, gate), of(Opcode.SILU, gate)
        slope = of(Opcode.ADD, s, of(Opcode.MUL, silu, of(Opcode.SIGMOID, of(Opcode.NEG, gate))))
        halves = (of(Opcode.MUL, dy, factor, dtype=x.dtype) for factor in (of(Opcode.MUL, up, slope), silu))
        return emit(Concat(dy.spec.rank - 1, 2), *halves)


@unit_call()
def swiglu(x: Tensor, *, out: Tensor | None = None) -> Call[Tensor]:
    """silu(gate) * up, where gate and up are the halves of x [..., 2n]. Gives [..., n].

    >>> atb.swiglu(tensor([0.0, 20.0, 3.0, 3.0]))
    tensor([ 0., 60.])
    """
    return Call(Swiglu, x, out=out)
