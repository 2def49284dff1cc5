"""Route: a block takes a run of tokens."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform, scratch_bytes
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling


@dataclass(frozen=True, kw_only=True)
class RouteTiling(RangeTiling):
    logits: TensorSpec  # [tokens, experts]
    weights: TensorSpec  # [tokens, choices]
    experts: TensorSpec  # [tokens, choices]
    normalize: bool

    def tile(self, platform: Platform) -> Self:
        tokens, count = self.logits.shape
        return self.split(platform, tokens, 32 * count, scratch=scratch_bytes(count, self.experts.shape[1], 2 * count))
