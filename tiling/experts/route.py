"""Route: a block takes a run of tokens."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling, Scratch


@dataclass(frozen=True, kw_only=True)
class RouteTiling(RangeTiling):
    logits: TensorSpec  # [tokens, experts]
    weights: TensorSpec  # [tokens, choices]
    experts: TensorSpec  # [tokens, choices]
    normalize: bool
    buffer: Scratch.Float = 0
    best: Scratch.Float = 0
    rank_keys: Scratch.Int64 = 0

    def tile(self, platform: Platform) -> Self:
        tokens, count = self.logits.shape
        return self.split(platform, tokens, 32 * count, buffer=count, best=self.experts.shape[1], rank_keys=count)
