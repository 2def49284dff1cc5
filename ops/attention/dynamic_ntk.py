"""DynamicNTK: rotary tables, where each sequence of a ragged batch has frequencies of its own."""

from dataclasses import dataclass

from torch import Tensor

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.enums import AclDataType, float_dtype_of
from atb_py.ops.base.op import Composed, Emitter, Op, Value
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.elementwise.elementwise import Elementwise, cast, plain
from atb_py.ops.movement.gather import Gather
from atb_py.ops.movement.reshape import Expand
from atb_py.ops.movement.row_owners import RowOwners
from atb_py.ops.movement.views import reshaped
from atb_py.ops.trig import Trig
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.elementwise.elementwise import Opcode


class DynamicNTKParam(Param):
    """positions [T], inv_freq [B, D/2], lengths [B] -> sin, cos [T, D] of position * inv_freq, tiled twice.

    The angle is rounded to fp32, as it is in the models that were trained with such tables.

    >>> tables = atb.Operation(atb.DynamicNTKParam("acl_float16"))
    >>> tables.forward([tensor([0, 1, 2]), ones(1, 4), tensor([3])])[0].shape
    torch.Size([3, 8])
    """

    out_data_type: AclDataType = AclDataType.ACL_DT_UNDEFINED

    def _bind(self) -> Binding:
        return Binding(DynamicNTK(float_dtype_of("out_data_type", self.out_data_type)), DynamicNTK.inputs)


@dataclass(frozen=True)
class DynamicNTK(Composed):
    inputs = ("positions", "inv_freq", "lengths")

    dtype: DType

    @property
    def output_count(self) -> int:
        return 2

    def compose(self, emit: Emitter, positions: Value, inv_freq: Value, lengths: Value) -> list[Value]:
        check.floats(inv_freq=inv_freq.spec)
        check.shape("inv_freq", inv_freq.spec, check.column("lengths", lengths.spec), "frequencies")
        tokens, half = check.column("positions", positions.spec, "tokens"), inv_freq.shape[1]
        [frequencies] = emit(Gather(), inv_freq, emit(RowOwners(tokens), lengths)[0])
        [angles] = emit(Angles(), reshaped(emit, positions, tokens, 1, 1), reshaped(emit, frequencies, tokens, 1, half))
        twice = (emit(Expand((tokens, 2, half)), table)[0] for table in emit(Trig(with_tan=False), angles))
        return [reshaped(emit, emit(cast(self.dtype), table)[0], tokens, 2 * half) for table in twice]


@dataclass(frozen=True)
class Angles(Op):
    """A product whose rounding to fp32 is part of its meaning: at a far position, that moves the angle visibly."""

    inputs = ("positions", "frequencies")
    kernel = Elementwise.kernel

    def infer(self, positions: TensorSpec, frequencies: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec(frequencies.shape, DType.FLOAT32)]

    def reference(self, positions: Tensor, frequencies: Tensor) -> list[Tensor]:
        return [positions.float() * frequencies.float()]

    def lower(self, emit: Lowering, *views: View) -> None:
        plain(Opcode.MUL, DType.FLOAT32).lower(emit, *views)
