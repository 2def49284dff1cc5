"""Evenly spaced integers: a block takes a run of them."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling


@dataclass(frozen=True, kw_only=True)
class ArangeTiling(RangeTiling):
    out: TensorSpec  # int64 [count]
    start: int
    step: int

    def tile(self, platform: Platform) -> Self:
        return self.split(platform, self.out.numel, 1, multiple=8)
