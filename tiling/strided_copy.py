"""A copy between any two layouts: a block takes a run of elements."""

from dataclasses import dataclass
from typing import Self

from ._platform import Platform
from ._spec import TensorSpec
from ._strided import merge_axes
from ._struct import RangeTiling


@dataclass(frozen=True, kw_only=True)
class StridedCopyTiling(RangeTiling):
    x: TensorSpec
    out: TensorSpec

    def tile(self, platform: Platform) -> Self:
        x, out = merge_axes(self.x, self.out)
        return self.split(platform, out.numel, 1, multiple=64, x=x, out=out)
