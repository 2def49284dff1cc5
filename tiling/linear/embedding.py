"""Embedding: a block reads a run of rows out of a packed weight."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, RangeTiling


@dataclass(frozen=True, kw_only=True)
class EmbeddingTiling(RangeTiling):
    panels: TensorSpec
    indices: Indices  # [tokens]
    out: TensorSpec  # fp32 [tokens, width]
    rows: int

    def tile(self, platform: Platform) -> Self:
        tokens, width = self.out.shape
        return self.split(platform, tokens, 8 * width)
