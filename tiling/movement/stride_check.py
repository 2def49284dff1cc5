"""StrideCheck: no blocks, as the check is all."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, Tiling


@dataclass(frozen=True, kw_only=True)
class StrideCheckTiling(Tiling):
    x: TensorSpec
    strides: Indices  # [x's rank]

    def tile(self, platform: Platform) -> Self:
        return self
