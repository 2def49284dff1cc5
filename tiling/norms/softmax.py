"""Softmax: a block takes a run of rows."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import alignment, tile_shape
from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling, Scratch


@dataclass(frozen=True, kw_only=True)
class SoftmaxTiling(RangeTiling):
    x: TensorSpec  # [rows, width]
    out: TensorSpec
    buffer: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        rows, width = self.x.shape
        return self.split(platform, rows, 4 * width, buffer=width)

    def tile_accelerator(self, platform: Platform) -> Self:
        count, width = self.x.shape
        rows, columns = tile_shape(platform, width, arrays=12)
        align = alignment(platform, self.x, self.out)
        return self.with_variant(ceil_div(count, rows), ROWS=rows, COLUMNS=columns, ALIGN=align)
