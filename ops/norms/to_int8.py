"""ATB's quantization to int8 and back. Values round to nearest even and saturate; NaN becomes 0."""

import math
from dataclasses import dataclass

import torch

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Op, Value, wide
from atb_py.ops.elementwise.elementwise import Elementwise, plain
from atb_py.ops.elementwise.swiglu import Swiglu
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.elementwise.elementwise import Instruction, Opcode
from atb_py.tiling.norms.to_int8 import ToInt8Tiling


def to_int8(x: torch.Tensor) -> torch.Tensor:
    return x.nan_to_num(0).round().clamp(-128, 127).to(torch.int8)


def by_row_peak(x: torch.Tensor) -> list[torch.Tensor]:
    """The int8 values, and the scale of each row."""
    peak = torch.nn.functional.pad(x.abs(), (0, 1)).amax(-1, keepdim=True)
    return [to_int8(x / peak * 127), peak.squeeze(-1) / 127]


@dataclass(frozen=True)
class ToInt8(Op):
    """x * factor / scale + offset + shift. The scale is one value, or has the shape of x's last axes."""

    inputs = ("x", "scale", "offset")
    optional = inputs[1:]
    kernel = ToInt8Tiling

    factor: float = 1.0
    shift: int = 0  # in place of an offset

    def infer(self, x: TensorSpec, scale: TensorSpec | None, offset: TensorSpec | None) -> list[TensorSpec]:
        check.floats(x=x, scale=scale)
        check.min_rank("x", x, 1)
        if scale and scale.numel != 1:
            sizes = check.squeezed(scale.shape)
            expect(sizes == x.shape[-len(sizes) :], "scale", f"one value, or the last axes of {x}", scale)
        if offset and offset.numel:
            check.dtypes([DType.INT8], offset=offset)
            fits = offset.numel == 1 or (scale and check.squeezed(offset.shape) == check.squeezed(scale.shape))
            expect(fits, "offset", f"no value, one value, or the shape of {scale}", offset)
        return [TensorSpec(x.shape, DType.INT8)]

    def reference(self, x: torch.Tensor, scale: torch.Tensor | None, offset: torch.Tensor | None) -> list[torch.Tensor]:
        y = wide(x) * self.factor if scale is None else wide(x) * self.factor / scale
        return [to_int8(y + (self.shift if offset is None or not offset.numel() else offset)).reshape(x.shape)]

    def lower(self, emit: Lowering, x: View, scale: View | None, offset: View | None, out: View) -> None:
        axes = len(check.squeezed(scale.shape)) if scale and scale.numel != 1 else 1
        rows, width = math.prod(x.shape[:-axes]), math.prod(x.shape[-axes:])
        emit.launch(
            ToInt8Tiling(
                x=emit.rows(x, rows, width),
                scale=scale and emit.rows(scale, scale.numel),
                offset=emit.rows(offset, offset.numel) if offset and offset.numel else None,
                out=emit.rows(out, rows, width),
                factor=self.factor,
                shift=self.shift,
            )
        )


@dataclass(frozen=True)
class DynamicToInt8(Op):
    """Gives x / scale, and scale = max(abs(x)) / 127 for each row."""

    inputs = ("x",)
    kernel = ToInt8Tiling

    swiglu: bool = False  # x stands for silu(its first half) * its second

    @property
    def name(self) -> str:
        return "SwigluQuant" if self.swiglu else "DynamicToInt8"

    @property
    def output_count(self) -> int:
        return 2

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check.floats(x=x)
        check.min_rank("x", x, 1)
        [x] = Swiglu().infer(x) if self.swiglu else [x]
        return [TensorSpec(x.shape, DType.INT8), TensorSpec(x.shape[:-1], DType.FLOAT32)]

    def reference(self, x: torch.Tensor) -> list[torch.Tensor]:
        return by_row_peak(Swiglu().reference(x)[0] if self.swiglu else wide(x))

    def lower(self, emit: Lowering, x: View, out: View, scale: View) -> None:
        x, out = (emit.rows(view, scale.numel, view.shape[-1]) for view in (x, out))
        emit.launch(ToInt8Tiling(x=x, out=out, row_scale=emit.rows(scale, scale.numel), swiglu=self.swiglu))


@dataclass(frozen=True)
class FromInt8(Composed):
    """(x - offset) * scale, in the scale's dtype. An empty offset counts as zero."""

    inputs = ("x", "scale", "offset")

    def compose(self, emit: Emitter, x: Value, scale: Value, offset: Value) -> list[Value]:
        check.dtypes([DType.INT8], x=x.spec)
        check.floats(scale=scale.spec)
        check.broadcasts("scale", scale.spec, x.shape)
        if not offset.spec.numel:
            return emit(plain(Opcode.MUL, scale.dtype), x, scale)
        check.dtypes([DType.INT8], offset=offset.spec)
        check.broadcasts("offset", offset.spec, x.shape)
        program = (Instruction(Opcode.SUB, 0, 2), Instruction(Opcode.MUL, 3, 1))
        return emit(Elementwise(3, program, scale.dtype), x, scale, offset)
