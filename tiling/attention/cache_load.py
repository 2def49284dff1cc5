"""CacheLoad: a block takes a run of the rows that come out."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, OptionalIndices, RangeTiling, Scratch


@dataclass(frozen=True, kw_only=True)
class CacheLoadTiling(RangeTiling):
    key_cache: TensorSpec  # [blocks, block size, heads, width]
    value_cache: TensorSpec
    block_table: Indices  # [sequences, any]
    lengths: Indices  # [sequences], or their running totals from 0
    starts: OptionalIndices  # [sequences]: positions, which are rounded down to a block
    key: TensorSpec  # [tokens, heads, width]
    value: TensorSpec
    totals: bool
    buffer: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        tokens, heads, width = self.key.shape
        width = max(width, self.value.shape[2])
        return self.split(platform, tokens, heads * width, buffer=width)
