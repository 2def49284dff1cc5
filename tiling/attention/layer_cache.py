"""LayerCache: a block takes a run of sequences."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, OptionalIndices, RangeTiling, Scratch


@dataclass(frozen=True, kw_only=True)
class LayerCacheTiling(RangeTiling):
    k: TensorSpec | None  # [tokens, heads * width]
    v: TensorSpec | None
    cache_k: TensorSpec  # [layers, batch, length, heads * width]
    cache_v: TensorSpec | None
    token_offset: Indices  # [batch]
    seq_len: Indices  # [batch]
    layer_id: OptionalIndices  # [1]
    running: OptionalIndices  # [batch]: a sequence with 0 is passed over
    table: TensorSpec  # [batch, 1]
    key_counts: TensorSpec | None  # [batch], of a ring
    ring: int  # unless 0, position p lies in row p % ring
    tokens: int
    most_queries: int  # of one sequence, as the cache and the mask allow
    most_keys: int
    buffer: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        batch, width = self.table.shape[0], max(new.shape[1] if new else 0 for new in (self.k, self.v))
        work = self.tokens * width // max(batch, 1) if self.k else 1
        return self.split(platform, batch, work, buffer=width)
