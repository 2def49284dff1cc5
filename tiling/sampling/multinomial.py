"""Multinomial: a block takes a run of rows."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling, Scratch


@dataclass(frozen=True, kw_only=True)
class MultinomialTiling(RangeTiling):
    probs: TensorSpec  # [batch, vocabulary]
    uniform: TensorSpec  # fp32 [samples]
    out: TensorSpec  # int32 [batch, samples]
    half_sums: bool  # the running sums are rounded to fp16
    buffer: Scratch.Float = 0
    sums: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        batch, width = self.probs.shape
        return self.split(platform, batch, 8 * width, buffer=width, sums=width)
