"""RmsNorm and LayerNorm: a block takes a run of rows."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import alignment, tile_shape
from atb_py.tiling.base.heads import NormKind
from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling, Scratch


@dataclass(frozen=True, kw_only=True)
class NormTiling(RangeTiling):
    """out = norm(summed) * (gamma + gamma_offset) + beta, where summed = x + bias + zoom * residual.

    With `residual_after`, the residual is added to out instead.
    """

    x: TensorSpec  # [rows, width], like residual, out and summed
    bias: TensorSpec | None = None  # [width], like gamma and beta
    residual: TensorSpec | None
    gamma: TensorSpec | None
    beta: TensorSpec | None = None
    out: TensorSpec
    summed: TensorSpec | None
    rstd: TensorSpec | None = None  # [rows]
    kind: NormKind
    eps: float
    zoom: float = 1.0
    gamma_offset: float = 0.0
    residual_after: bool = False
    row_buffer: Scratch.Float = 0
    residual_buffer: Scratch.Float = 0
    gamma_buffer: Scratch.Float = 0
    beta_buffer: Scratch.Float = 0
    bias_buffer: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        rows, width = self.x.shape
        buffers = ["row_buffer", "residual_buffer", "gamma_buffer", "beta_buffer", "bias_buffer"]
        return self.split(platform, rows, width, **dict.fromkeys(buffers, width))

    def tile_accelerator(self, platform: Platform) -> Self:
        count, width = self.x.shape
        rows, columns = tile_shape(platform, width, arrays=16)
        align = alignment(platform, self.x, self.residual)
        centred = self.kind == NormKind.LAYER
        return self.with_variant(ceil_div(count, rows), ROWS=rows, COLUMNS=columns, ALIGN=align, CENTRED=centred)
