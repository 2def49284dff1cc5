"""SwiGLU: a block takes a run of output elements."""

from dataclasses import dataclass
from typing import Self

from ._platform import Platform
from ._spec import TensorSpec
from ._struct import RangeTiling


@dataclass(frozen=True, kw_only=True)
class SwigluTiling(RangeTiling):
    x: TensorSpec  # [rows, 2 * width]: gate, then up
    out: TensorSpec  # [rows, width]

    def tile(self, platform: Platform) -> Self:
        return self.split(platform, self.out.numel, 3, multiple=32)
