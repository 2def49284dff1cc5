"""Activation: ATB's nonlinearities, SwiGLU among them."""

from torch import Tensor

from atb_py.ops.base.call import Call, unit_call
from atb_py.ops.base.enums import prefixed
from atb_py.ops.base.op import Op
from atb_py.ops.base.param import Binding, Choice, Param, unsupported
from atb_py.ops.elementwise.elementwise import Elementwise, constant, plain
from atb_py.ops.elementwise.swiglu import Swiglu, SwigluBackward
from atb_py.tiling.elementwise.elementwise import Instruction, Opcode


class ActivationType(Choice):
    """The functions of `ActivationParam` and `activation`.

    >>> atb.activation(tensor([-1.0, 2.0]), atb.ActivationType.ACTIVATION_RELU)
    tensor([0., 2.])
    """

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
    """x -> the same shape; SWIGLU_FORWARD halves the last axis, and SWIGLU_BACKWARD takes dy, x and gives dx.

    >>> atb.Operation(atb.ActivationParam("activation_relu")).forward([tensor([-1.0, 2.0])])
    [tensor([0., 2.])]
    """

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


@unit_call()
def activation(x: Tensor, activation_type: str | ActivationType | int, *, out: Tensor | None = None) -> Call[Tensor]:
    """Applies an ActivationType to each value of x, of any shape. The prefix may be left out: "relu", "gelu" (exact)...

    >>> atb.activation(tensor([-1.0, 2.0]), "relu")
    tensor([0., 2.])
    """
    return Call(activation_of_type, x, out=out, kind=activation_type)


def activation_of_type(kind: int | str) -> Op:
    return ActivationParam(prefixed("ACTIVATION_", kind), gelu_mode="NONE_MODE")._bind().op
