"""Linear on int8 operands: a block takes a run of rows, which stay in cache, and a run of the weight's rows."""

from dataclasses import dataclass, replace
from typing import Self

from atb_py.tiling.base.platform import Platform, ceil_div, even_pieces, round_up
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Scratch, Tiling

MAX_DEPTH = 2**17 - 1  # one more product of -128 and -128 would overflow int32

_TILE_ROWS = 4
_STRIP = 48  # columns that are scaled and stored together: whole register tiles, and whole vectors
_WIDEST_VECTOR = 32  # in int16 values


@dataclass(frozen=True, kw_only=True)
class Int8LinearTiling(Tiling):
    """out = (x @ weight^T + bias) * scale * token_scale, with the sum in exact integers."""

    x: TensorSpec  # int8 [batch, rows, depth]
    weight: TensorSpec  # int8 [batch, columns, depth]
    bias: TensorSpec | None  # int32 [batch, columns]
    scale: TensorSpec  # [batch, columns]: fp32, or its bits in the low half of a 64-bit integer
    token_scale: TensorSpec | None  # fp32 [batch, rows]
    out: TensorSpec  # [batch, rows, columns]
    block_rows: int = 0
    block_columns: int = 0
    strip: int = _STRIP
    padded_depth: int = 0  # of a row of x, once it is widened to int16
    wide_rows: Scratch.Int16 = 0
    strip_sums: Scratch.Int32 = 0
    strip_scales: Scratch.Float = 0
    strip_values: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        (batch, rows, depth), columns = self.x.shape, self.out.shape[2]
        padded_depth = round_up(depth, _WIDEST_VECTOR) + _WIDEST_VECTOR  # the gap keeps rows in different cache sets
        block_rows = even_pieces(rows, min(platform.local_bytes // 4 // padded_depth, 128), multiple=_TILE_ROWS)
        row_blocks, strips = batch * ceil_div(rows, block_rows), ceil_div(columns, _STRIP)
        block_strips = platform.share(row_blocks * strips, block_rows * depth * _STRIP // 32)
        block_strips = even_pieces(strips, block_strips)
        return replace(
            self,
            blocks=row_blocks * ceil_div(strips, block_strips),
            block_rows=block_rows,
            block_columns=block_strips * _STRIP,
            padded_depth=padded_depth,
            wide_rows=block_rows * padded_depth,
            strip_sums=block_rows * _STRIP,
            strip_scales=_STRIP,
            strip_values=_STRIP,
        )
