"""Gives a row to each column of codes, as pack_codes wants them. A block takes some stretches of all those rows."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling, Scratch

_STRETCH = 16  # words, which are a cache line


@dataclass(frozen=True, kw_only=True)
class TransposeCodesTiling(RangeTiling):
    """Code k of row w * len(fields) + f of `out` lies in words[picks[k, 0], w], from bit picks[k, 1] + fields[f]."""

    words: TensorSpec  # int32 [rows, width]
    picks: TensorSpec  # int32 [depth, 2]
    fields: TensorSpec  # int32
    out: TensorSpec  # int32 [width * len(fields), words of depth codes]; zeros fill the last
    bits: int  # 4 or 8
    stretch: int = 0
    picked: Scratch.Float = 0  # a vector of words for each code of a stretch

    def tile(self, platform: Platform) -> Self:
        rows, length = self.out.shape
        codes = _STRETCH * 32 // self.bits
        picked = codes * platform.processor.lanes
        return self.split(platform, ceil_div(length, _STRETCH), rows * codes, stretch=_STRETCH, picked=picked)
