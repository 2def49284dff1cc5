"""SwiGLU: a block takes a run of output elements."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import alignment, tile_shape
from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling


@dataclass(frozen=True, kw_only=True)
class SwigluTiling(RangeTiling):
    x: TensorSpec  # [rows, 2 * width]: gate, then up
    out: TensorSpec  # [rows, width]

    def tile(self, platform: Platform) -> Self:
        return self.split(platform, self.out.numel, 3, multiple=32)

    def tile_accelerator(self, platform: Platform) -> Self:
        count, width = self.out.shape
        rows, columns = tile_shape(platform, width, arrays=12)
        blocks = ceil_div(count, rows) * ceil_div(width, columns)
        return self.with_variant(blocks, ROWS=rows, COLUMNS=columns, ALIGN=alignment(platform, self.x, self.out))
