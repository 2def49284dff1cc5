"""On CUDA, writes or adds rows at indices. A block takes a tile of the updates."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.accelerator import alignment, tile_shape
from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, OptionalIndices, Tiling, changed

_MOST_ROWS = 256  # as each has an address of its own


@dataclass(frozen=True, kw_only=True)
class ScatterTiling(Tiling):
    """With the fields of ScatterRowsTiling. It adds, to values of 32 or 64 bits, unless it has `owners`."""

    target: TensorSpec
    indices: Indices
    updates: TensorSpec
    alpha: TensorSpec | None = None
    valid: OptionalIndices = None
    owners: TensorSpec | None = None  # int64 [outer, rows], given as zeros: the last update of each row

    def tile_accelerator(self, platform: Platform) -> Self:
        """For plain writes, the blocks find the owners, and finish blocks then store their values."""
        outer, count, inner = self.updates.shape
        rows, columns = tile_shape(platform, inner, arrays=12)
        rows = min(rows, _MOST_ROWS)
        down, across = ceil_div(outer * count, rows), ceil_div(inner, columns)
        variant = {"ROWS": rows, "COLUMNS": columns, "ALIGN": alignment(platform, self.target, self.updates)}
        if self.owners:
            return changed(self, finish_blocks=down * across).with_variant(down, **variant)
        return self.with_variant(down * across, **variant)
