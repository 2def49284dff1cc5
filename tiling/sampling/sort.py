"""Sort: a block takes a run of rows."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import alignment, tile_shape
from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling, Scratch


@dataclass(frozen=True, kw_only=True)
class SortTiling(RangeTiling):
    x: TensorSpec  # [rows, width]
    values: TensorSpec  # [rows, count]
    indices: TensorSpec  # int32 or int64, like values
    buffer: Scratch.Float = 0
    rank_keys: Scratch.Int64 = 0
    best: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        (rows, width), count = self.x.shape, self.values.shape[1]
        return self.split(platform, rows, width + 256 * count, buffer=width, rank_keys=width, best=count)

    def tile_accelerator(self, platform: Platform) -> Self:
        count, width = self.x.shape
        rows, columns = tile_shape(platform, width, arrays=32)
        kept, align = tile_shape(platform, self.values.shape[1], arrays=32)[1], alignment(platform, self.x)
        return self.with_variant(ceil_div(count, rows), ROWS=rows, COLUMNS=columns, COUNT=kept, ALIGN=align)
