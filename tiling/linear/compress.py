"""Packs a bf16 weight as BFLOAT12. Blocks count the escapes of a run of panels, and finish blocks write the panels."""

from dataclasses import dataclass, replace
from typing import Self

from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling, Scratch
from atb_py.tiling.formats import PANEL, Format


@dataclass(frozen=True, kw_only=True)
class CompressTiling(RangeTiling):
    weight: TensorSpec  # [matrices, parts, columns, depth]; the panels of the parts alternate
    out: TensorSpec  # bytes, with room for an escape from every step
    pairs: Scratch.Float = 0  # a panel, as BFLOAT16

    def tile(self, platform: Platform) -> Self:
        matrices, parts, columns, depth = self.weight.shape
        values = Format.BFLOAT12.steps(depth) * Format.BFLOAT12.step * PANEL
        tiled = self.split(platform, matrices * parts * ceil_div(columns, PANEL), values, pairs=values // 2)
        return replace(tiled, finish_blocks=tiled.blocks)
