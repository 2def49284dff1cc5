"""GroupTopk: a block takes a run of tokens."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform, scratch_bytes
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling


@dataclass(frozen=True, kw_only=True)
class GroupTopkTiling(RangeTiling):
    scores: TensorSpec  # [tokens, groups, experts in a group]
    kept: int  # groups
    counted: int  # scores that add up to a group's

    def tile(self, platform: Platform) -> Self:
        tokens, groups, width = self.scores.shape
        scratch = scratch_bytes(width, groups, 2 * max(groups, width))
        return self.split(platform, tokens, 32 * groups * width, scratch=scratch)
