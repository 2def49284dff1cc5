"""SwiGLU: a block takes a run of output elements."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling


@dataclass(frozen=True, kw_only=True)
class SwigluTiling(RangeTiling):
    x: TensorSpec  # [rows, 2 * width]: gate, then up
    out: TensorSpec  # [rows, width]

    def tile(self, platform: Platform) -> Self:
        return self.split(platform, self.out.numel, 3, multiple=32)
