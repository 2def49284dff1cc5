"""GroupedAccumulate: an item is some rows by one panel of columns, of one group."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.struct import Indices, RangeTiling, Scratch
from atb_py.tiling.formats import PANEL, Format
from atb_py.tiling.processors import Multiplier

_ROWS = 96
_SLAB = 128  # of the reduction, so that a panel stays in L1


@dataclass(frozen=True, kw_only=True)
class GroupedAccumulateTiling(RangeTiling):
    x: TensorSpec  # [rows, depth]
    weight: TensorSpec  # [depth, columns]
    ends: Indices  # [groups], along the depth
    accum: TensorSpec  # fp32 [groups, rows, columns]
    multiplier: Multiplier = Multiplier()  # noqa: RUF009 (it is frozen)
    block_rows: int = 0
    slab: int = 0
    row_bytes: int = 0
    activations: Scratch.Byte = 0
    panel_buffer: Scratch.Float = 0
    sums: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        groups, rows, columns = self.accum.shape
        format = Format.BFLOAT16 if self.weight.dtype == DType.BFLOAT16 else Format.FLOAT32
        multiplier = platform.processor.multiplier(self.x.dtype, format)
        return self.split(
            platform,
            groups * ceil_div(rows, _ROWS) * ceil_div(columns, PANEL),
            min(rows, _ROWS) * self.x.shape[1] // max(groups, 1),
            multiplier=multiplier,
            block_rows=_ROWS,
            slab=_SLAB,
            row_bytes=multiplier.row_bytes(_SLAB),
            activations=_ROWS * multiplier.row_bytes(_SLAB),
            panel_buffer=_SLAB * PANEL,
            sums=_ROWS * PANEL,
        )
