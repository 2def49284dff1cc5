"""RopeMatrix: an item is a tile of positions of one head. Heads run fastest, and so share their tables."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.panels import PANEL, TILE_ROWS
from atb_py.tiling.base.platform import Platform, ceil_div, even_pieces, round_up, scratch_bytes
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling


@dataclass(frozen=True, kw_only=True)
class RopeMatrixTiling(RangeTiling):
    x: TensorSpec  # [batch, heads, positions, width], like the tables (by broadcasting) and the result
    y: TensorSpec  # [width, width]
    sin: TensorSpec
    cos: TensorSpec
    out: TensorSpec
    tile_rows: int = 0

    def tile(self, platform: Platform) -> Self:
        batch, heads, positions, width = self.x.shape
        padded = round_up(width, PANEL)
        rows = even_pieces(positions, platform.local_bytes // (64 * max(padded, 1)), multiple=TILE_ROWS)
        tiles = [TILE_ROWS * padded] * 2 + [rows * padded] * 2  # x, x @ y, sin, cos
        shuffle = [width, width, 48 * padded]  # sources, signs, and at worst a window for each column
        scratch = scratch_bytes(*tiles, width * padded, *shuffle)
        items = batch * heads * ceil_div(positions, rows)
        return self.split(platform, items, rows * width, tile_rows=rows, scratch=scratch)
