"""Gives a row to each column of codes, as pack_codes wants them. A block takes some stretches of all those rows."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling

_STRETCH = 16  # words, which are a cache line


@dataclass(frozen=True, kw_only=True)
class TransposeCodesTiling(RangeTiling):
    """Code k of row w * len(fields) + f of `out` lies in words[picks[k, 0], w], from bit picks[k, 1] + fields[f]."""

    words: TensorSpec  # int32 [rows, width]
    picks: TensorSpec  # int32 [depth, 2]
    fields: TensorSpec  # int32
    out: TensorSpec  # int32 [width * len(fields), words of depth codes]; zeros fill the last
    bits: int
    stretch: int = 0

    def tile(self, platform: Platform) -> Self:
        rows, length = self.out.shape
        return self.split(platform, ceil_div(length, _STRETCH), rows * _STRETCH * 32 // self.bits, stretch=_STRETCH)
