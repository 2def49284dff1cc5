"""Linear: a block takes a run of rows and a run of column groups, and walks the reduction in slabs.

A group is the PANEL output columns that end together: one panel of the weight, or two with SwiGLU.
"""

from dataclasses import dataclass, replace
from typing import Self

from atb_py.tiling.base.panels import PANEL, TILE_ROWS
from atb_py.tiling.base.platform import Platform, ceil_div, even_pieces
from atb_py.tiling.base.spec import Q16_GROUP, DType, TensorSpec
from atb_py.tiling.base.struct import Scratch, Tiling

_MAX_SLAB = 768  # keeps half of a 16-bit panel, the part that a register tile reads, within L1
_MAX_GROUPS = 16  # bounds the partial sums that wait for the next slab


@dataclass(frozen=True, kw_only=True)
class LinearTiling(Tiling):
    """out = activation(x @ weight^T * scales + bias) + residual."""

    x: TensorSpec  # [batch, rows, depth]
    weight: TensorSpec  # [batch, weight rows, depth] with a unit stride on either side, or packed panels
    scales: TensorSpec | None = None  # [weight rows], for an int8 weight
    bias: TensorSpec | None  # [batch, weight rows]
    residual: TensorSpec | None  # like out
    out: TensorSpec  # [batch, rows, columns]
    columns: int
    depth: int
    packed: bool
    swiglu: bool
    block_rows: int = 0
    block_groups: int = 0
    slab: int = 0
    x_buffer: Scratch.Float = 0
    all_sums: Scratch.Float = 0
    panel_buffer: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        batch, rows, _ = self.x.shape
        groups, panels = ceil_div(self.columns, PANEL), 1 + self.swiglu
        slab = self._slab(rows)
        in_slabs = slab < self.depth
        # The rows of x take up to half of L2, and stay there while the weight streams past.
        row_bytes = slab * (2 if self.x.dtype == DType.Q16 else 4)
        block_rows = even_pieces(rows, min(platform.local_bytes // 2 // row_bytes, 256), multiple=TILE_ROWS)
        row_blocks = batch * ceil_div(rows, block_rows)

        group_work = max(min(rows, block_rows), 4) * self.depth * panels * PANEL // 16
        block_groups = min(platform.share(row_blocks * groups, group_work), max(groups, 1))
        one_row = self.packed and rows == 1  # its panels are read as several streams, three at a time
        limit = min(block_groups, _MAX_GROUPS) if in_slabs else block_groups
        block_groups = even_pieces(groups, limit, multiple=3 if one_row and limit > 12 else 1)

        sums = PANEL * panels * (block_groups if one_row else block_rows * (block_groups if in_slabs else 1))
        return replace(
            self,
            blocks=row_blocks * ceil_div(groups, block_groups),
            block_rows=block_rows,
            block_groups=block_groups,
            slab=slab,
            x_buffer=block_rows * (slab + 16),
            all_sums=sums,
            panel_buffer=0 if self.packed else slab * PANEL,
        )

    def _slab(self, rows: int) -> int:
        # A weight that is read once gains nothing from staying in cache, and streams best in one piece.
        whole = self.packed and rows <= TILE_ROWS
        limit = 2 * _MAX_SLAB if self.x.dtype == DType.Q16 else _MAX_SLAB
        return even_pieces(self.depth, self.depth if whole else limit, multiple=Q16_GROUP)
