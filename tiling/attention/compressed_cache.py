"""CompressedCache: a block takes a run of the sequences' heads."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, OptionalIndices, RangeTiling, Scratch


@dataclass(frozen=True, kw_only=True)
class CompressedCacheTiling(RangeTiling):
    """Each head of each sequence has consecutive rows of the caches, from its slot on.

    Without offsets, it keeps its last `wins` tokens. With them, it keeps all but the `wins` from its offset on.
    """

    key: TensorSpec  # [tokens, heads, width]
    value: TensorSpec | None
    key_cache: TensorSpec  # [blocks, block size, 1, width]
    value_cache: TensorSpec | None
    slots: Indices  # [sequences * heads], like wins and offsets
    wins: Indices
    seq_len: Indices  # [sequences]
    offsets: OptionalIndices
    keeps_mean: bool  # one row stands for the tokens that are left out
    buffer: Scratch.Float = 0
    mean: Scratch.Float = 0
    order: Scratch.Int64 = 0  # for the check

    def tile(self, platform: Platform) -> Self:
        [runs], width = self.slots.shape, max(x.shape[2] for x in (self.key, self.value) if x)
        return self.split(platform, runs, self.key.numel // max(runs, 1), buffer=width, mean=width, order=runs)
