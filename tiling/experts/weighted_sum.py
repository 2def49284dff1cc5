"""WeightedSum: a block takes a run of output rows."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import alignment, tile_shape
from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling, Scratch


@dataclass(frozen=True, kw_only=True)
class WeightedSumTiling(RangeTiling):
    parts: TensorSpec  # [rows, terms, width]
    weights: TensorSpec  # [rows, terms]
    out: TensorSpec  # [rows, width]
    weight_buffer: Scratch.Float = 0
    buffer: Scratch.Float = 0
    total: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        rows, terms, width = self.parts.shape
        return self.split(platform, rows, terms * width, weight_buffer=terms, buffer=width, total=width)

    def tile_accelerator(self, platform: Platform) -> Self:
        rows, width = self.out.shape
        columns, align = tile_shape(platform, width, arrays=8)[1], alignment(platform, self.parts, self.out)
        return self.with_variant(rows * ceil_div(width, columns), COLUMNS=columns, ALIGN=align)
