"""Gather: an item is one run of contiguous output."""

import math
from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import alignment, tile_shape
from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, RangeTiling


@dataclass(frozen=True, kw_only=True)
class GatherTiling(RangeTiling):
    x: TensorSpec  # [batch, outer, axis, inner]
    indices: Indices  # [batch, count]
    out: TensorSpec  # [batch, outer, count, inner]

    def tile(self, platform: Platform) -> Self:
        batch, outer, count, inner = self.out.shape
        return self.split(platform, batch * outer * count, 8 + inner // 8)

    def tile_accelerator(self, platform: Platform) -> Self:
        *rows, width = self.out.shape
        _, columns = tile_shape(platform, width, arrays=12, itemsize=1)
        blocks = math.prod(rows) * ceil_div(width, columns)
        return self.with_variant(blocks, COLUMNS=columns, ALIGN=alignment(platform, self.x))
