"""On CUDA, the likeliest tokens of each row in order: all that TopkToppSampling could keep, and perhaps a few more.

A block picks a row's candidates. Finish blocks then share out the work of ranking them.
"""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import alignment
from atb_py.tiling.base.platform import Platform, power_of_two
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import OptionalIndices, Tiling, changed

_COLUMNS, _WARPS = 2048, 8
_SHARES, _ROWS = 16, 64  # a row's finish blocks, and the candidates that each ranks at a time


@dataclass(frozen=True, kw_only=True)
class ShortlistTiling(Tiling):
    probs: TensorSpec  # these four as in TopkToppSamplingTiling
    k: OptionalIndices
    p: TensorSpec
    topk: int
    keys: TensorSpec  # int32 [batch, vocabulary], like ids: the candidates, in the order of their ids
    ids: TensorSpec
    counts: TensorSpec  # int32 [batch, 2]: the candidates, and how many of them top-k keeps, without their ties
    values: TensorSpec  # fp32, and then int32, in the shape of keys: the candidates, the likeliest first
    tokens: TensorSpec

    def tile_accelerator(self, platform: Platform) -> Self:
        batch, width = self.probs.shape
        columns, align = min(power_of_two(width), _COLUMNS), alignment(platform, self.probs)
        return changed(self, finish_blocks=batch * _SHARES).with_variant(
            batch, COLUMNS=columns, ALIGN=align, SHARES=_SHARES, ROWS=_ROWS, num_warps=_WARPS
        )
