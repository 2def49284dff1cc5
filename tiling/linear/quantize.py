"""Quantize activations to Q16: a block takes a run of rows."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling, Scratch


@dataclass(frozen=True, kw_only=True)
class QuantizeTiling(RangeTiling):
    x: TensorSpec  # [rows, width]
    out: TensorSpec  # Q16 [rows, bytes]
    buffer: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        rows, width = self.x.shape
        return self.split(platform, rows, width, buffer=width)
