"""out = exp(x - max(x)) / sum(exp(x - max(x))), along each row."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import Kernel, floats, offsets
from atb_py.kernels.triton.common.tiles import at, blocks, column_span, read, row_span, size, write
from atb_py.tiling.norms.softmax import SoftmaxTiling

T = offsets(SoftmaxTiling, "x out")


@triton.jit
def softmax(x, out, t, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr):
    width = size(t, T.x, 1, ALIGN)
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        rows, in_rows = row_span(block * ROWS, size(t, T.x, 0), ROWS)
        peak = tl.full((ROWS, 1), float("-inf"), tl.float32)
        for first in range(0, width, COLUMNS):
            columns, in_columns = column_span(first, width, COLUMNS)
            values = read(at(x, t, T.x, ALIGN, rows) + columns, in_rows & in_columns)
            peak = tl.maximum(peak, tl.max(tl.where(in_columns, values, float("-inf")), 1)[:, None])

        total = tl.zeros((ROWS, 1), tl.float32)
        for first in range(0, width, COLUMNS):
            columns, in_columns = column_span(first, width, COLUMNS)
            values = read(at(x, t, T.x, ALIGN, rows) + columns, in_rows & in_columns)
            total += tl.sum(tl.where(in_columns, tl.exp(values - peak), 0.0), 1)[:, None]

        for first in range(0, width, COLUMNS):
            columns, in_columns = column_span(first, width, COLUMNS)
            values = read(at(x, t, T.x, ALIGN, rows) + columns, in_rows & in_columns)
            write(at(out, t, T.out, ALIGN, rows) + columns, tl.exp(values - peak) / total, in_rows & in_columns)


KERNEL = Kernel(T, softmax, lambda t: floats(t.x, t.out))
