"""Elewise: ATB's arithmetic, comparisons, casts and quantization."""

from dataclasses import dataclass

from pydantic import Field
from torch import Tensor

from atb_py.errors import expect
from atb_py.ops.base.call import Call, unit_call
from atb_py.ops.base.enums import AclDataType, dtype_of, prefixed
from atb_py.ops.base.op import Composed, Emitter, Op, Value
from atb_py.ops.base.param import Binding, Choice, Fields, Param, unsupported
from atb_py.ops.elementwise.elementwise import cast, plain, with_scalar
from atb_py.ops.norms.to_int8 import DynamicToInt8, FromInt8, ToInt8
from atb_py.tiling.base.spec import DType
from atb_py.tiling.elementwise.elementwise import Opcode


class ElewiseParam(Param):
    """x, or x and y, which broadcast -> one tensor. Comparisons and logic give int8.

    The PER_CHANNEL modes take x, scale, offset, and the offset may be empty. DYNAMIC_QUANT gives int8 and the scales.

    >>> atb.Operation(atb.ElewiseParam("elewise_add")).forward([tensor([1.0, 2.0]), tensor([10.0])])
    [tensor([11., 12.])]
    """

    class ElewiseType(Choice):
        ELEWISE_UNDEFINED = 0
        ELEWISE_CAST = 1
        ELEWISE_MULS = 2
        ELEWISE_COS = 3
        ELEWISE_SIN = 4
        ELEWISE_NEG = 5
        ELEWISE_QUANT = 6
        ELEWISE_LOGICAL_NOT = 7
        ELEWISE_ADD = 8
        ELEWISE_MUL = 9
        ELEWISE_REALDIV = 10
        ELEWISE_LOGICAL_AND = 11
        ELEWISE_LOGICAL_OR = 12
        ELEWISE_LESS = 13
        ELEWISE_GREATER = 14
        ELEWISE_SUB = 15
        ELEWISE_EQUAL = 16
        ELEWISE_QUANT_PER_CHANNEL = 17
        ELEWISE_DEQUANT_PER_CHANNEL = 18
        ELEWISE_DYNAMIC_QUANT = 19
        ELEWISE_TANH = 20

    class QuantParam(Fields):
        input_scale: float = 1.0
        asymmetric: bool = False
        input_offset: int = 0

    class MulsParam(Fields):
        var_attr: float = 0.0

    elewise_type: ElewiseType = ElewiseType.ELEWISE_UNDEFINED
    quant_param: QuantParam = Field(default_factory=QuantParam)
    muls_param: MulsParam = Field(default_factory=MulsParam)
    out_tensor_type: AclDataType = AclDataType.ACL_DT_UNDEFINED

    def _bind(self) -> Binding:
        kind = self.elewise_type.name.removeprefix("ELEWISE_")
        if kind == "QUANT":
            return Binding(ToInt8(self.quant_param.input_scale, self.quant_param.input_offset), ("x",))
        op = self._op(kind)
        return Binding(op, op.input_names)

    def _op(self, kind: str) -> Op:
        if kind == "CAST":
            undefined = self.out_tensor_type == AclDataType.ACL_DT_UNDEFINED
            return DefaultCast() if undefined else cast(dtype_of("out_tensor_type", self.out_tensor_type))
        if kind == "MULS":
            return with_scalar(Opcode.MUL, self.muls_param.var_attr)
        if kind in ("COS", "SIN", "NEG", "TANH", "ADD", "MUL", "SUB", "REALDIV"):
            return plain(Opcode[kind.removeprefix("REAL")])
        if kind in ("LOGICAL_NOT", "LOGICAL_AND", "LOGICAL_OR", "LESS", "GREATER", "EQUAL"):
            return plain(Opcode[kind.removeprefix("LOGICAL_")], DType.INT8)
        if kind == "QUANT_PER_CHANNEL":
            return ToInt8()
        if kind == "DEQUANT_PER_CHANNEL":
            return FromInt8()
        if kind == "DYNAMIC_QUANT":
            self._only_default("quant_param.asymmetric")
            return DynamicToInt8()
        raise unsupported("elewise_type", self.elewise_type)


@dataclass(frozen=True)
class DefaultCast(Composed):
    """ATB's cast without a target: fp32 becomes fp16, and the rest become fp32."""

    inputs = ("x",)

    def compose(self, emit: Emitter, x: Value) -> list[Value]:
        return emit(cast(DType.FLOAT16 if x.dtype == DType.FLOAT32 else DType.FLOAT32), x)


@unit_call()
def elewise(
    x: Tensor, y: Tensor | None, elewise_type: str | ElewiseParam.ElewiseType | int, *, out: Tensor | None = None
) -> Call[Tensor]:
    """Applies one of ATB's ElewiseType to x and y, which broadcast. The prefix may be left out: "add", "less"...

    For "sin" and its like, y is None.

    >>> atb.elewise(tensor([1.0, 2.0]), tensor([10.0]), "add")
    tensor([11., 12.])
    """
    tensors = (x,) if y is None else (x, y)
    return Call(_of_type, *tensors, out=out, kind=elewise_type, count=len(tensors))


def _of_type(kind: int | str, count: int) -> Op:
    param = ElewiseParam(prefixed("ELEWISE_", kind))
    name, (op, inputs, *_) = param.elewise_type.name, param._bind()
    expect(name != "ELEWISE_MULS", "Elewise: elewise_type", "one without a parameter (or an ElewiseParam)", name)
    expect(len(inputs) == count, f"Elewise: {name}", f"{len(inputs)} tensors", count)
    return op
