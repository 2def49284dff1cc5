"""Gather: an item is one run of contiguous output."""

from dataclasses import dataclass
from typing import Self

from ._platform import Platform
from ._spec import TensorSpec
from ._struct import Indices, RangeTiling


@dataclass(frozen=True, kw_only=True)
class GatherTiling(RangeTiling):
    x: TensorSpec  # [batch, outer, axis, inner]
    indices: Indices  # [batch, count]
    out: TensorSpec  # [batch, outer, count, inner]

    def tile(self, platform: Platform) -> Self:
        batch, outer, count, inner = self.out.shape
        return self.split(platform, batch * outer * count, 8 + inner // 8)
