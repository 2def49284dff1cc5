"""Activation: ATB's nonlinearities, SwiGLU among them."""

import math
from dataclasses import dataclass

import torch

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op, wide
from atb_py.ops.base.param import Binding, Choice, Param, unsupported
from atb_py.ops.elementwise.elementwise import Elementwise, constant, plain
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.elementwise.elementwise import Instruction, Opcode
from atb_py.tiling.elementwise.swiglu import SwigluTiling


class ActivationType(Choice):
    ACTIVATION_UNDEFINED = 0
    ACTIVATION_RELU = 1
    ACTIVATION_GELU = 2
    ACTIVATION_FAST_GELU = 3
    ACTIVATION_SWISH = 4
    ACTIVATION_LOG = 5
    ACTIVATION_SWIGLU_FORWARD = 6
    ACTIVATION_SWIGLU_BACKWARD = 7
    ACTIVATION_SIGMOID = 8
    ACTIVATION_FASTER_GELU_FORWARD = 9
    ACTIVATION_MAX = 10


class ActivationParam(Param):
    """x -> the same shape; SWIGLU_FORWARD halves the last axis, and SWIGLU_BACKWARD takes dy, x and gives dx."""

    class GeLUMode(Choice):
        TANH_MODE = 0
        NONE_MODE = 1

    activation_type: ActivationType = ActivationType.ACTIVATION_UNDEFINED
    scale: float = 1.0
    dim: int = -1
    gelu_mode: GeLUMode = GeLUMode.TANH_MODE

    def _bind(self) -> Binding:
        self._only_default("dim")
        op = self._op(self.activation_type.name.removeprefix("ACTIVATION_"))
        return Binding(op, op.input_names)

    def _op(self, kind: str) -> Op:
        if kind in ("RELU", "LOG", "SIGMOID"):
            return plain(Opcode[kind])
        if kind == "GELU":
            return plain(Opcode.GELU if self.gelu_mode else Opcode.GELU_TANH)
        if kind in ("SWISH", "FAST_GELU", "FASTER_GELU_FORWARD"):
            return _swish(self.scale if kind == "SWISH" else 1.702)
        if kind == "SWIGLU_FORWARD":
            return Swiglu()
        if kind == "SWIGLU_BACKWARD":
            return SwigluBackward()
        raise unsupported("activation_type", self.activation_type)


def _swish(scale: float) -> Elementwise:
    """x * sigmoid(scale * x)."""
    if scale == 1:
        return plain(Opcode.SILU)
    steps = (Instruction(Opcode.MUL, 0, 1), Instruction(Opcode.SIGMOID, 2), Instruction(Opcode.MUL, 0, 3))
    return Elementwise(1, (constant(scale), *steps))


@dataclass(frozen=True)
class Swiglu(Op):
    inputs = ("x",)
    kernel = SwigluTiling

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check.floats(x=x)
        expect(x.rank and x.shape[-1] % 2 == 0, "x", "an even last axis: gate, then up", x)
        return [TensorSpec((*x.shape[:-1], x.shape[-1] // 2), x.dtype)]

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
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

    def reference(self, dy: torch.Tensor, x: torch.Tensor) -> list[torch.Tensor]:
        gate, up = wide(x).tensor_split(2, -1)
        sigmoid = gate.sigmoid()
        return [torch.cat([up * sigmoid * (1 + gate * (1 - sigmoid)) * dy, gate * sigmoid * dy], -1)]
