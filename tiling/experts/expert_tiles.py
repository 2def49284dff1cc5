"""On an accelerator, sorts a step's choices by expert and cuts them into the grouped product's tiles of rows.

A block takes one expert, and the last block takes the ids that are out of range.
"""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import capacity, without_spills
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Tiling, changed

FEW_ROWS, MANY_ROWS = 16, 64


def tile_rows(choices: int, matrices: int) -> int:
    """Small tiles serve while most experts fill no more than one."""
    return FEW_ROWS if choices <= FEW_ROWS * matrices else MANY_ROWS


def tile_count(choices: int, matrices: int) -> int:
    """The most that any ids can need. The tiles that are left over have no rows."""
    return min(choices, choices // tile_rows(choices, matrices) + matrices + 1)


@dataclass(frozen=True, kw_only=True)
class ExpertTilesTiling(Tiling):
    experts: TensorSpec  # [tokens, choices]
    order: TensorSpec  # int32 [tokens * choices]: the choices, numbered through, by expert
    tiles: TensorSpec  # int32 [tokens * choices, 3]: each one's expert, and where its rows begin and end in `order`
    matrices: int
    rows: int = 0  # of a tile

    def tile_accelerator(self, platform: Platform) -> Self:
        tiled = changed(self, rows=tile_rows(self.experts.numel, self.matrices))
        blocks = self.matrices + 1 if self.experts.numel else 0
        return tiled.with_variant(blocks, COLUMNS=capacity(platform, 8) // 2, **without_spills(platform))
