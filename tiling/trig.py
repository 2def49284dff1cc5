"""Trig: a block takes a run of elements."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform, scratch_bytes
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling

_TILE = 2048


@dataclass(frozen=True, kw_only=True)
class TrigTiling(RangeTiling):
    x: TensorSpec  # [elements], like the results
    sin: TensorSpec
    cos: TensorSpec
    tan: TensorSpec | None
    tile_size: int = 0

    def tile(self, platform: Platform) -> Self:
        scratch = scratch_bytes(_TILE)
        return self.split(platform, self.x.numel, 8, multiple=64, tile_size=_TILE, scratch=scratch)
