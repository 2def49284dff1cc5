"""Quantization to int8, with the norm that may come before it: a block takes a run of rows."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.heads import NormKind
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling, Scratch


@dataclass(frozen=True, kw_only=True)
class ToInt8Tiling(RangeTiling):
    """out = round(normed * factor / scale + offset + shift), where normed = norm(x + residual) * gamma + beta.

    With `row_scale`, each row finds its own scale, that of its largest value, and writes it there.
    """

    x: TensorSpec  # [rows, width], like residual, out, summed and normed
    residual: TensorSpec | None = None
    gamma: TensorSpec | None = None  # [width], like beta
    beta: TensorSpec | None = None
    scale: TensorSpec | None = None  # [width] or [1], like offset
    offset: TensorSpec | None = None
    out: TensorSpec
    summed: TensorSpec | None = None
    normed: TensorSpec | None = None
    row_scale: TensorSpec | None = None  # fp32 [rows]
    swiglu: bool = False  # x is twice as wide, and stands for silu(its first half) * its second
    kind: NormKind = NormKind.NONE
    eps: float = 0.0
    factor: float = 1.0
    shift: float = 0.0
    buffer: Scratch.Float = 0
    residual_buffer: Scratch.Float = 0
    gamma_buffer: Scratch.Float = 0
    beta_buffer: Scratch.Float = 0
    scale_buffer: Scratch.Float = 0
    offset_buffer: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        rows, width = self.out.shape
        buffers = ["buffer", "residual_buffer", "gamma_buffer", "beta_buffer", "scale_buffer", "offset_buffer"]
        return self.split(platform, rows, 2 * self.x.shape[1], **dict.fromkeys(buffers, width))
