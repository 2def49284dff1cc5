"""NonzeroIndices: one block, as an index's place follows from all before it."""

from dataclasses import dataclass, replace
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Tiling


@dataclass(frozen=True, kw_only=True)
class NonzeroIndicesTiling(Tiling):
    x: TensorSpec  # integers
    indices: TensorSpec  # int64 [x's rank, x's size]
    count: TensorSpec  # int64 [1]

    def tile(self, platform: Platform) -> Self:
        return replace(self, blocks=1)
