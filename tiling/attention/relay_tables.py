"""RelayTables: one block, as there is little to do."""

from dataclasses import dataclass, replace
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, Tiling


@dataclass(frozen=True, kw_only=True)
class RelayTablesTiling(Tiling):
    seq_len: Indices  # [batch], like the next two
    kv_len: Indices
    share_map: Indices
    share_len: Indices  # [prefixes]
    out: TensorSpec  # int64 [4, batch]: a sequence's prefix, its length, and the sequence's own queries and keys
    most_shared: int
    most_own: int

    def tile(self, platform: Platform) -> Self:
        return replace(self, blocks=1)
