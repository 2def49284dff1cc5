"""ReshapeAndCache: a block stores a run of tokens."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import alignment, head_tile
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, RangeTiling, Scratch


@dataclass(frozen=True, kw_only=True)
class ReshapeAndCacheTiling(RangeTiling):
    key: TensorSpec  # [tokens, heads, width]
    value: TensorSpec | None
    key_cache: TensorSpec  # [blocks, block size, heads, width]
    value_cache: TensorSpec | None
    slots: Indices  # [tokens]
    buffer: Scratch.Float = 0
    sorted_slots: Scratch.Int64 = 0  # for the check

    def tile(self, platform: Platform) -> Self:
        tokens, heads, width = self.key.shape
        width = max(width, self.value.shape[2] if self.value else 0)
        return self.split(platform, tokens, heads * width, buffer=width, sorted_slots=tokens)

    def tile_accelerator(self, platform: Platform) -> Self:
        """A block is one token, which it walks in tiles of whole heads."""
        align = alignment(platform, self.key, self.value, self.key_cache, self.value_cache)
        return self.with_variant(self.key.shape[0], **head_tile(platform, self.key, self.value), ALIGN=align)
