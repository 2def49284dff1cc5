"""Reductions and running sums along one axis. An item is a strip of the columns that lie after that axis."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling, Scratch

_STRIP = 256


class Reduction(IntEnum):
    SUM = 0
    MEAN = 1
    CUMSUM = 2
    MAX = 3
    MIN = 4
    ARGMAX = 5  # the first of equal values
    ARGMIN = 6


@dataclass(frozen=True, kw_only=True)
class ReduceTiling(RangeTiling):
    x: TensorSpec  # [outer, extent, inner], with a unit stride along inner or, if that is 1, along extent
    out: TensorSpec  # [outer, 1, inner], or like x for a running sum
    kind: Reduction
    strip: int = 0
    value_buffer: Scratch.Int64 = 0  # each of these three holds floats for floats
    state_buffer: Scratch.Int64 = 0
    result_buffer: Scratch.Int64 = 0
    places: Scratch.Int64 = 0

    def tile(self, platform: Platform) -> Self:
        outer, extent, inner = self.x.shape
        return self.split(
            platform,
            outer * ceil_div(inner, _STRIP),
            max(extent, 1) * min(inner, _STRIP),
            strip=_STRIP,
            value_buffer=_STRIP,
            state_buffer=_STRIP,
            result_buffer=_STRIP,
            places=_STRIP,
        )
