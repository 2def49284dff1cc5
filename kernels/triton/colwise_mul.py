"""out[i, j] = vec[i] * mat[i, j], in complex64. The columns of a tile are floats, two to a number."""

import triton
import triton.language as tl
from atb_py.extend.triton import Kernel, at, blocks, column_span, offsets, read, row_span, size, turn, write
from atb_py.tiling.colwise_mul import ColwiseMulTiling

T = offsets(ColwiseMulTiling, "mat vec out")


@triton.jit
def colwise_mul(mat, vec, out, t, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr):
    width = 2 * size(t, T.mat, 1, ALIGN)
    across = tl.cdiv(width, COLUMNS)
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        rows, in_rows = row_span(block // across * ROWS, size(t, T.mat, 0), ROWS)
        columns, in_columns = column_span(block % across * COLUMNS, width, COLUMNS)
        real = read(at(vec, t, T.vec, 1, 2 * rows), in_rows)
        imaginary = read(at(vec + 1, t, T.vec, 1, 2 * rows), in_rows)
        z = read(at(mat, t, T.mat, ALIGN, 2 * rows) + columns, in_rows & in_columns)
        write(at(out, t, T.out, ALIGN, 2 * rows) + columns, z * real + turn(z, 1) * imaginary, in_rows & in_columns)


KERNEL = Kernel(T, colwise_mul, complex_as_floats=True)
