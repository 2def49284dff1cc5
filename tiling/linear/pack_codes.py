"""Moves the bits of a file's codes into panels. A block takes a run of panels, and goes along them period by period."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import RangeTiling, Scratch
from atb_py.tiling.formats import GROUP, PANEL, Format


@dataclass(frozen=True, kw_only=True)
class PackCodesTiling(RangeTiling):
    """A period is a run of a row that is whole words and whole steps. Its moves are the same for every column."""

    data: TensorSpec  # bytes [matrices, parts, columns, row]; the panels of the parts alternate
    moves: TensorSpec  # uint32 [n, 4]: a word of the period, its rotation to the left, a mask, and the line to join
    out: TensorSpec  # bytes
    depth: int
    format: Format
    period_bytes: int
    period_steps: int
    flip: int  # the bits that are inverted in each word of the result
    words: Scratch.Float = 0  # of a period, with a column in each lane
    lines: Scratch.Byte = 0

    def tile(self, platform: Platform) -> Self:
        matrices, parts, columns, _ = self.data.shape
        return self.split(
            platform,
            matrices * parts * ceil_div(columns, PANEL),
            self.depth * PANEL,
            words=ceil_div(self.period_bytes, GROUP) * GROUP // 4 * PANEL,
            lines=self.period_steps * self.format.step_bytes,
        )
