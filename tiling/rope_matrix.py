"""RopeMatrix: an item is a tile of positions of one head. Heads run fastest, and so share their tables."""

from dataclasses import dataclass
from typing import Self

from atb_py.extend.tiling import (
    PANEL,
    DType,
    Format,
    Multiplier,
    Platform,
    RangeTiling,
    Scratch,
    TensorSpec,
    alignment,
    ceil_div,
    power_of_two,
    round_up,
)

_TILE_ROWS = 12  # whole register tiles on every processor, whose tables stay in L1 from head to head
_WINDOW_BYTES = 128  # the kernel's Window, with the widest vectors


@dataclass(frozen=True, kw_only=True)
class RopeMatrixTiling(RangeTiling):
    x: TensorSpec  # [batch, heads, positions, width], like the tables (by broadcasting) and the result
    y: TensorSpec  # [width, width]
    sin: TensorSpec
    cos: TensorSpec
    out: TensorSpec
    tile_rows: int = 0
    multiplier: Multiplier = Multiplier()  # noqa: RUF009 (it is frozen)
    row_bytes: int = 0
    x_buffer: Scratch.Byte = 0  # the rows of x in one register tile
    turned_buffer: Scratch.Float = 0  # the same rows of x @ y
    sin_buffer: Scratch.Float = 0
    cos_buffer: Scratch.Float = 0
    y_panels: Scratch.Float = 0
    sources: Scratch.Int32 = 0  # this and the next two, if y is a signed permutation
    signs: Scratch.Float = 0
    windows: Scratch.Byte = 0

    def tile(self, platform: Platform) -> Self:
        batch, heads, positions, width = self.x.shape
        padded = round_up(width, PANEL)
        format = Format.BFLOAT16 if self.y.dtype == DType.BFLOAT16 else Format.FLOAT32
        multiplier = platform.processor.multiplier(self.x.dtype, format)
        row_bytes = multiplier.row_bytes(width)
        rows = max(min(positions, _TILE_ROWS), 1)
        return self.split(
            platform,
            batch * heads * ceil_div(positions, rows),
            rows * width,
            tile_rows=rows,
            multiplier=multiplier,
            row_bytes=row_bytes,
            x_buffer=multiplier.tile_rows * row_bytes,
            turned_buffer=multiplier.tile_rows * padded,
            sin_buffer=rows * padded,
            cos_buffer=rows * padded,
            y_panels=width * padded,
            sources=width,
            signs=width,
            windows=padded * _WINDOW_BYTES,  # at worst one for each column
        )

    def tile_accelerator(self, platform: Platform) -> Self:
        batch, heads, positions, width = self.x.shape
        rows, columns = 32, min(max(power_of_two(width), 16), 128)
        blocks = batch * heads * ceil_div(positions, rows) * ceil_div(width, columns)
        align = alignment(platform, self.x, self.y, self.sin, self.cos)
        # Without tensor cores, a product's operands pass through registers.
        depth = 16 if platform.kind == "cuda" and self.x.dtype.itemsize > 2 else min(columns, 64)
        return self.with_variant(blocks, ROWS=rows, COLUMNS=columns, DEPTH=depth, ALIGN=align)
