"""Packs a weight of floats as integers. A block takes a run of panels."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling
from atb_py.tiling.formats import PANEL, Format


@dataclass(frozen=True, kw_only=True)
class QuantizeTiling(RangeTiling):
    weight: TensorSpec  # [matrices, parts, columns, depth]; the panels of the parts alternate
    out: TensorSpec | None = None  # bytes
    scales: TensorSpec | None = None  # for INT8: fp32 [matrices, parts, columns]
    format: Format  # INT8, or CODES4 or CODES8 with an fp16 scale for each group

    def tile(self, platform: Platform) -> Self:
        matrices, parts, columns, depth = self.weight.shape
        return self.split(platform, matrices * parts * ceil_div(columns, PANEL), depth * PANEL)
