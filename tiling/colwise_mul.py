"""ColwiseMul: a block takes a run of elements wherever rows end, so one long row is shared too."""

from dataclasses import dataclass
from typing import Self

from atb_py.extend.tiling import Platform, RangeTiling, TensorSpec, alignment, ceil_div, tile_shape


@dataclass(frozen=True, kw_only=True)
class ColwiseMulTiling(RangeTiling):
    mat: TensorSpec  # [rows, columns]
    vec: TensorSpec  # [rows]
    out: TensorSpec  # [rows, columns]

    def tile(self, platform: Platform) -> Self:
        return self.split(platform, self.mat.numel, 1, multiple=8)

    def tile_accelerator(self, platform: Platform) -> Self:
        count, width = self.mat.shape
        rows, floats = tile_shape(platform, 2 * max(width, 1), arrays=24)
        blocks = ceil_div(count, rows) * ceil_div(2 * width, floats)
        return self.with_variant(blocks, ROWS=rows, COLUMNS=floats, ALIGN=alignment(platform, self.mat))
