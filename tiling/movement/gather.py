"""Gather: an item is one run of contiguous output."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, RangeTiling


@dataclass(frozen=True, kw_only=True)
class GatherTiling(RangeTiling):
    x: TensorSpec  # [batch, outer, axis, inner]
    indices: Indices  # [batch, count]
    out: TensorSpec  # [batch, outer, count, inner]

    def tile(self, platform: Platform) -> Self:
        batch, outer, count, inner = self.out.shape
        return self.split(platform, batch * outer * count, 8 + inner // 8)
