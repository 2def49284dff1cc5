"""out = x * cos + (x @ y) * sin, with the product on the tensor cores or the cube."""

import triton
import triton.language as tl
from atb_py.extend.triton import Kernel, at, blocks, column_span, fetch, offsets, read, row_span, size, write
from atb_py.tiling.rope_matrix import RopeMatrixTiling

T = offsets(RopeMatrixTiling, "x y sin cos out")


@triton.jit
def rope_matrix(
    x, y, sin, cos, out, t, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, ALIGN: tl.constexpr
):
    heads, positions, width = size(t, T.x, 1), size(t, T.x, 2), size(t, T.x, 3, ALIGN)
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(positions, ROWS)
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        # Heads run fastest, and so find their tables in the cache.
        h, tile = block % heads, block // heads
        b = tile // across // down
        rows, in_rows = row_span(tile // across % down * ROWS, positions, ROWS)
        columns, in_columns = column_span(tile % across * COLUMNS, width, COLUMNS)

        turned = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, width, DEPTH):
            x_columns, in_x = column_span(first, width, DEPTH)
            y_rows, in_y = row_span(first, width, DEPTH)
            left = fetch(at(x, t, T.x, ALIGN, b, h, rows) + x_columns, in_rows & in_x)
            right = fetch(at(y, t, T.y, ALIGN, y_rows) + columns, in_y & in_columns)
            if x.dtype.element_ty != y.dtype.element_ty:
                left, right = left.to(tl.float32), right.to(tl.float32)
            turned += tl.dot(left, right, input_precision="ieee")

        inside = in_rows & in_columns
        values = read(at(x, t, T.x, ALIGN, b, h, rows) + columns, inside)
        cosines = read(at(cos, t, T.cos, ALIGN, b, h, rows) + columns, inside)
        sines = read(at(sin, t, T.sin, ALIGN, b, h, rows) + columns, inside)
        write(at(out, t, T.out, ALIGN, b, h, rows) + columns, values * cosines + turned * sines, inside)


KERNEL = Kernel(T, rope_matrix, cube=True)
