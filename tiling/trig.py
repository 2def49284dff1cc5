"""Trig: a block takes a run of elements."""

from dataclasses import dataclass
from typing import Self

from atb_py.extend.tiling import Platform, RangeTiling, Scratch, TensorSpec, capacity, ceil_div, flat_variant

_TILE = 2048


@dataclass(frozen=True, kw_only=True)
class TrigTiling(RangeTiling):
    x: TensorSpec  # [elements], like the results
    sin: TensorSpec
    cos: TensorSpec
    tan: TensorSpec | None
    tile_size: int = 0
    unwanted: Scratch.Float = 0  # takes tan, if it is absent

    def tile(self, platform: Platform) -> Self:
        return self.split(platform, self.x.numel, 8, multiple=64, tile_size=_TILE, unwanted=_TILE)

    def tile_accelerator(self, platform: Platform) -> Self:
        columns = capacity(platform, arrays=24) // 2  # the reduction of an angle takes many registers
        return self.with_variant(ceil_div(self.x.numel, columns), COLUMNS=columns, **flat_variant(platform))
