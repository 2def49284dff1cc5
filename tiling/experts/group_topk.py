"""GroupTopk: a block takes a run of tokens."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling, Scratch


@dataclass(frozen=True, kw_only=True)
class GroupTopkTiling(RangeTiling):
    scores: TensorSpec  # [tokens, groups, experts in a group]
    kept: int  # groups
    counted: int  # scores that add up to a group's
    buffer: Scratch.Float = 0
    merits: Scratch.Float = 0
    rank_keys: Scratch.Int64 = 0

    def tile(self, platform: Platform) -> Self:
        tokens, groups, width = self.scores.shape
        return self.split(
            platform, tokens, 32 * groups * width, buffer=width, merits=groups, rank_keys=max(groups, width)
        )
