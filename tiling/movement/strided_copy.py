"""A copy between any two layouts: a block takes a run of elements."""

from dataclasses import dataclass, replace
from typing import Self

from atb_py.tiling.accelerator import strided_tiles
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.strided import merge_axes
from atb_py.tiling.base.struct import RangeTiling


@dataclass(frozen=True, kw_only=True)
class StridedCopyTiling(RangeTiling):
    x: TensorSpec
    out: TensorSpec

    def tile(self, platform: Platform) -> Self:
        x, out = merge_axes(self.x, self.out)
        return self.split(platform, out.numel, 1, multiple=64, x=x, out=out)

    def tile_accelerator(self, platform: Platform) -> Self:
        (out, x), blocks, variant = strided_tiles(platform, [self.out, self.x], arrays=8)
        return replace(self, x=x, out=out).with_variant(blocks, **variant)
