"""GroupedLinear: a block takes one expert and a run of its column groups, and finds the rows that chose it.

Which experts are chosen is data, so the split counts on the most that can be: one for each choice.
"""

from dataclasses import dataclass, replace
from typing import Self

from atb_py.tiling.base.panels import PANEL, TILE_ROWS
from atb_py.tiling.base.platform import Platform, ceil_div, even_pieces, round_up
from atb_py.tiling.base.spec import Q16_GROUP, TensorSpec
from atb_py.tiling.base.struct import Indices, Scratch, Tiling

_MAX_SLAB = 768  # as in Linear
_MAX_GROUPS = 16  # bounds the partial sums, and gives several cores a share of an expert that most tokens chose


@dataclass(frozen=True, kw_only=True)
class GroupedLinearTiling(Tiling):
    """out[t, c] = activation(x[t, c] @ weight[experts[t, c]]^T * scales)."""

    x: TensorSpec  # [tokens, choices, depth]
    weight: TensorSpec  # [experts, weight rows, depth], or [experts, panels, panel] if packed
    scales: TensorSpec | None  # [experts, weight rows], for an int8 weight
    experts: Indices  # [tokens, choices]
    out: TensorSpec  # [tokens, choices, columns]
    columns: int
    depth: int
    packed: bool
    swiglu: bool
    block_rows: int = 0
    block_groups: int = 0
    slab: int = 0
    short_slab: int = 0  # for rows that fit one register tile
    choice_buffer: Scratch.Int64 = 0  # a token and a place for each row
    x_buffer: Scratch.Float = 0
    all_sums: Scratch.Float = 0
    panel_buffer: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        choices = self.experts.numel
        busy, groups, panels = min(choices, self.weight.shape[0]), ceil_div(self.columns, PANEL), 1 + self.swiglu
        slab = even_pieces(self.depth, _MAX_SLAB, multiple=Q16_GROUP)
        # Such rows read the weight once, which streams best in one piece.
        short_slab = round_up(max(self.depth, 1), Q16_GROUP) if self.packed else slab
        block_rows = round_up(max(min(choices, platform.local_bytes // 8 // slab, 256), 1), TILE_ROWS)

        group_work = max(ceil_div(choices, busy or 1), 4) * self.depth * panels * PANEL // 16
        block_groups = even_pieces(groups, min(platform.share(busy * groups, group_work), _MAX_GROUPS))
        return replace(
            self,
            blocks=busy * ceil_div(groups, block_groups),
            block_rows=block_rows,
            block_groups=block_groups,
            slab=slab,
            short_slab=short_slab,
            choice_buffer=2 * block_rows,
            x_buffer=max(block_rows * (slab + 16), TILE_ROWS * (short_slab + 16)),
            all_sums=block_groups * block_rows * panels * PANEL,
            panel_buffer=0 if self.packed else slab * PANEL,
        )
