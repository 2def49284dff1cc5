"""ReshapeAndCache: a block stores a run of tokens."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform, scratch_bytes
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, RangeTiling


@dataclass(frozen=True, kw_only=True)
class ReshapeAndCacheTiling(RangeTiling):
    key: TensorSpec  # [tokens, heads, width]
    value: TensorSpec | None
    key_cache: TensorSpec  # [blocks, block size, heads, width]
    value_cache: TensorSpec | None
    slots: Indices  # [tokens]

    def tile(self, platform: Platform) -> Self:
        tokens, heads, width = self.key.shape
        width = max(width, self.value.shape[2] if self.value else 0)
        # The check sorts the slots there too.
        return self.split(platform, tokens, heads * width, scratch=scratch_bytes(max(width, 2 * tokens)))
