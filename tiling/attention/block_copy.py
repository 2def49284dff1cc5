"""BlockCopy: a block fills a run of the destinations."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import alignment, tile_shape
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, RangeTiling, Scratch


@dataclass(frozen=True, kw_only=True)
class BlockCopyTiling(RangeTiling):
    key_cache: TensorSpec  # [blocks, block size, heads, width]
    value_cache: TensorSpec
    src: Indices  # [sources]
    dst: Indices  # [destinations]
    cum_sum: Indices  # [sources]
    sorted: Scratch.Int64 = 0  # the destinations, for the check

    def tile(self, platform: Platform) -> Self:
        (count,), (_, lines, heads, width) = self.dst.shape, self.key_cache.shape
        return self.split(platform, count, lines * heads * width // 4, sorted=count)

    def tile_accelerator(self, platform: Platform) -> Self:
        """A block fills one head of one destination."""
        caches = self.key_cache, self.value_cache
        rows, columns = tile_shape(platform, max(cache.shape[3] for cache in caches), arrays=12, itemsize=1)
        blocks = self.dst.shape[0] * self.key_cache.shape[2]
        return self.with_variant(blocks, ROWS=rows, COLUMNS=columns, ALIGN=alignment(platform, *caches))
