"""out = silu(gate) * up."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.functions import sigmoid
from atb_py.kernels.triton.common.kernel import Kernel, floats, offsets
from atb_py.kernels.triton.common.tiles import at, blocks, column_span, read, row_span, size, write
from atb_py.tiling.elementwise.swiglu import SwigluTiling

T = offsets(SwigluTiling, "x out")


@triton.jit
def swiglu(x, out, t, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr):
    width = size(t, T.out, 1, ALIGN)
    across = tl.cdiv(width, COLUMNS)
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        rows, in_rows = row_span(block // across * ROWS, size(t, T.out, 0), ROWS)
        columns, in_columns = column_span(block % across * COLUMNS, width, COLUMNS)
        inside = in_rows & in_columns
        gate = read(at(x, t, T.x, ALIGN, rows) + columns, inside)
        up = read(at(x + width, t, T.x, ALIGN, rows) + columns, inside)
        write(at(out, t, T.out, ALIGN, rows) + columns, gate * sigmoid(gate) * up, inside)


KERNEL = Kernel(T, swiglu, lambda t: floats(t.x, t.out))
