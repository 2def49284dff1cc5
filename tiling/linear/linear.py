"""The one projection: dense, grouped and integer. A block takes some rows and a run of column groups.

A group is the PANEL output columns that end together: one panel of the weight, or two if gated. The reduction goes
in slabs fixed by position. Each is summed on its own and they are added in order, so no split changes a result's bits.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Self

from atb_py.tiling.base.platform import Platform, ceil_div, even_pieces, round_up
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.struct import OptionalIndices, Scratch, Tiling, changed
from atb_py.tiling.elementwise.elementwise import Instruction
from atb_py.tiling.factors import Decoding
from atb_py.tiling.formats import GROUP, PANEL, Format
from atb_py.tiling.processors import Dot, Multiplier

MAX_INT8_DEPTH = 2**17 - 1  # one more product of -128 and -128 would overflow int32
MAX_ACTIVATION = 20  # instructions

_SLAB = 1024
_STREAMS = 3  # one row reads the panels of up to this many groups at once
_LEAST_ROWS, _MAX_ROWS = 32, 256
_MAX_GROUPS = 16  # of a block whose sums wait for the next slab, or that takes an expert which most tokens may choose


@dataclass(frozen=True, kw_only=True)
class LinearTiling(Tiling):
    """out = activation(x @ weight^T * scales + bias) + residual.

    For an int8 x: out = (x @ weight^T + bias) * scales * row_scales, with the sum in exact integers.
    With `experts`, a batch entry is a token, a row is one of its choices, and each has the matrix that it chose.
    """

    x: TensorSpec  # [batch, rows, depth]
    weight: TensorSpec  # [matrices, weight rows, depth] with a unit stride on either side, or the bytes of panels
    scales: TensorSpec | None = None  # [matrices, weight rows]: fp32, or its bits in the low half of 64
    bias: TensorSpec | None = None  # [matrices, weight rows]
    row_scales: TensorSpec | None = None  # fp32 [batch, rows]
    residual: TensorSpec | None = None  # like out
    experts: OptionalIndices = None  # [batch, rows]
    live: TensorSpec | None = None  # bool [batch, rows]; the other rows are not computed, and give zeros
    out: TensorSpec  # [batch, rows, columns]
    depth: int
    matrices: int = 1
    format: Format = Format.NONE
    decoding: Decoding = Decoding()  # noqa: RUF009 (it is frozen)
    activation: Annotated[tuple[Instruction, ...], MAX_ACTIVATION] = ()  # a program, with the sum in register 0
    gated: bool = False  # the weight's second half gives register 1, and so the result has half of the columns
    fast: bool = False  # x may be rounded to bf16, or to int8 for codes

    multiplier: Multiplier = Multiplier()  # noqa: RUF009 (it is frozen)
    slab: int = 0
    block_rows: int = 0
    column_blocks: int = 0
    grain: int = 0  # a block's groups come in multiples of this
    whole_rows: int = 0  # so many rows of x fit the scratch in all their depth; more go slab by slab
    whole_row_bytes: int = 0
    slab_row_bytes: int = 0
    factor_stride: int = 0
    factor_buffer: Scratch.Float = 0  # for a slab of each stream
    chosen: Scratch.Int64 = 0  # the rows at hand
    activations: Scratch.Byte = 0
    totals: Scratch.Float = 0
    slab_sums: Scratch.Float = 0
    panel_buffer: Scratch.Float = 0  # one slab of a weight that is not packed

    @property
    def groups(self) -> int:
        return ceil_div(self.out.shape[2], PANEL)

    @property
    def group_width(self) -> int:
        return PANEL * (1 + self.gated)

    def tile(self, platform: Platform) -> Self:
        multiplier = platform.processor.multiplier(self.x.dtype, self._panel_format(), fast=self.fast)
        whole_row, slab_row = multiplier.row_bytes(self.depth), multiplier.row_bytes(min(self.depth, _SLAB))
        # The rows of x take a little over half of L2 at most, and stay there while the weight streams past.
        room = platform.local_bytes * 9 // 16
        rows = self.experts.numel if self.experts else self.x.shape[1]
        block_rows = min(even_pieces(rows, min(room // slab_row, _MAX_ROWS)), max(rows, 1))
        if multiplier.dot == Dot.INT8_PAIRS and _LEAST_ROWS <= room // whole_row < block_rows:
            block_rows = even_pieces(rows, room // whole_row)  # to read codes again costs less than to round x again
        whole_rows = min(max(room // whole_row, 1), block_rows)
        tiled = changed(self, multiplier=multiplier, slab=_SLAB, block_rows=block_rows, whole_rows=whole_rows)
        tiled = tiled._by_experts(platform) if self.experts else tiled._by_rows(platform)

        factors = self.format.factor_floats(min(self.depth, _SLAB))
        waiting = ceil_div(self.groups, tiled.column_blocks) if whole_rows < block_rows else 1
        return changed(
            tiled,
            whole_row_bytes=whole_row,
            slab_row_bytes=slab_row,
            factor_stride=factors,
            factor_buffer=_STREAMS * factors,
            chosen=block_rows,
            activations=max(whole_rows * whole_row, block_rows * slab_row),
            totals=max(waiting * block_rows, _STREAMS) * self.group_width,
            slab_sums=max(block_rows, _STREAMS) * self.group_width,
            panel_buffer=0 if self.format else round_up(min(self.depth, _SLAB), GROUP) * PANEL,
        )

    def _panel_format(self) -> Format:
        """The kernel makes panels of a weight that is not packed, and widens fp16 on the way."""
        dtype = self.weight.dtype
        return self.format or Format.holding(DType.FLOAT32 if dtype == DType.FLOAT16 else dtype)

    def _work(self, rows: int) -> int:
        """Of one group. Reading the weight costs as much as a few rows."""
        return max(rows, 4) * self.depth * self.group_width // 16

    def _by_experts(self, platform: Platform) -> Self:
        """Which experts are chosen is data, so this counts on the most that can be: one for each choice."""
        choices = math.prod(self.x.shape[:2])
        busy = min(choices, self.matrices)
        share = platform.share(busy * self.groups, self._work(ceil_div(choices, busy or 1)))
        worth_splitting = platform.blocks(self.groups, self._work(choices)) > 1  # were all choices one expert's
        column_blocks = ceil_div(self.groups, min(share, _MAX_GROUPS) if worth_splitting else share)
        return changed(self, blocks=busy * column_blocks, column_blocks=column_blocks or 1, grain=1)

    def _by_rows(self, platform: Platform) -> Self:
        batch, rows, _ = self.x.shape
        row_blocks = batch * ceil_div(rows, self.block_rows)
        if not row_blocks * self.groups:
            return changed(self, column_blocks=1)
        wanted = platform.blocks(row_blocks * self.groups, self._work(self.block_rows))
        if (
            row_blocks == 1
            and not self.live
            and wanted >= platform.cores
            and self._slabs_balance_better(platform.cores)
        ):
            return self._by_slabs(platform.cores)

        column_blocks = ceil_div(wanted, row_blocks)
        if self.whole_rows < self.block_rows:
            column_blocks = max(column_blocks, ceil_div(self.groups, _MAX_GROUPS))
        if wanted >= platform.cores and row_blocks < 4 * platform.cores:  # as many blocks for each core
            column_blocks = round_up(column_blocks, platform.cores // math.gcd(platform.cores, row_blocks))
        column_blocks = min(column_blocks, self.groups)
        streams = rows == 1 and self.groups >= 8 * _STREAMS * platform.cores and self.groups >= _STREAMS * column_blocks
        return changed(
            self, blocks=row_blocks * column_blocks, column_blocks=column_blocks, grain=_STREAMS if streams else 1
        )

    def _slabs_balance_better(self, cores: int) -> bool:
        """Adding the slabs up afterwards is counted as one slab more, and must gain a twentieth."""
        slabs = ceil_div(self.depth, _SLAB)
        return 1.05 * (ceil_div(self.groups * slabs, cores) + 1) < ceil_div(self.groups, cores) * slabs

    def _by_slabs(self, cores: int) -> Self:
        """For many cores and few groups: a block takes a run of the groups' slabs, and finish blocks add them up."""
        pieces, finish_blocks = self.groups * ceil_div(self.depth, _SLAB), min(cores, self.groups)
        return changed(
            self,
            blocks=min(cores, pieces),
            finish_blocks=finish_blocks,
            column_blocks=finish_blocks,
            grain=1,
            workspace=4 * pieces * self.block_rows * self.group_width,
        )
