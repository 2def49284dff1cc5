"""out[b, o, i] = x[b, o, indices[b, i]], or zeros for an index out of range."""

import triton
import triton.language as tl
from atb_py.kernels.triton._kernel import Kernel, offsets
from atb_py.kernels.triton._tiles import at, blocks, clamp, column_span, fetch, row_span, size, span
from atb_py.tiling.gather import GatherTiling

T = offsets(GatherTiling, "x indices out")


@triton.jit
def gather(x, indices, out, t, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr):
    outer, count, inner = size(t, T.out, 1), size(t, T.out, 2), size(t, T.out, 3, ALIGN)
    across, down = tl.cdiv(inner, COLUMNS), tl.cdiv(count, ROWS)
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        plane, first = block // across // down, block // across % down * ROWS
        b, o = plane // outer, plane % outer
        places, in_places = span(first, count, ROWS)
        columns, in_columns = column_span(block % across * COLUMNS, inner, COLUMNS)
        wanted = fetch(at(indices, t, T.indices, 1, b, places), in_places).to(tl.int64)[:, None]
        chosen = clamp(wanted, 0, size(t, T.x, 2) - 1)
        values = tl.load(at(x, t, T.x, ALIGN, b, o, chosen) + columns, in_columns)
        values = tl.where(chosen == wanted, values, tl.zeros_like(values))
        rows, in_rows = row_span(first, count, ROWS)
        tl.store(at(out, t, T.out, ALIGN, b, o, rows) + columns, values, in_rows & in_columns)


# Clamping needs a row to clamp to.
KERNEL = Kernel(T, gather, lambda t: t.x.dtype == t.out.dtype and t.x.shape[2] > 0)
