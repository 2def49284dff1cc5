"""RowOwners: one block, as there is little to do."""

from dataclasses import dataclass, replace
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import OptionalIndices, Tiling


@dataclass(frozen=True, kw_only=True)
class RowOwnersTiling(Tiling):
    lengths: OptionalIndices  # [runs], which sum to the rows
    ends: OptionalIndices  # or else their running totals; the last run also takes any rows that follow
    owners: TensorSpec  # int64 [rows]: the run of each
    places: TensorSpec  # int64 [rows]: its place in that run
    longest: int  # of the lengths

    def tile(self, platform: Platform) -> Self:
        return replace(self, blocks=1)
