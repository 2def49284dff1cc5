"""RmsNorm and LayerNorm, with the residual sum before them. A row of any width is read again from the cache."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import Kernel, floats, offsets
from atb_py.kernels.triton.common.tiles import at, blocks, column_span, read, real, row_span, size, write
from atb_py.tiling.base.heads import NormKind
from atb_py.tiling.norms.norm import NormTiling

T = offsets(NormTiling, "x bias residual gamma beta out summed rstd kind eps zoom gamma_offset")


@triton.jit
def _sum(x, bias, residual, t, rows, in_rows, first, COLUMNS: tl.constexpr, ALIGN: tl.constexpr):
    columns, in_columns = column_span(first, size(t, T.x, 1, ALIGN), COLUMNS)
    inside = in_rows & in_columns
    values = read(at(x, t, T.x, ALIGN, rows) + columns, inside)
    if bias is not None:
        values += read(bias + columns, in_columns)
    if residual is not None:
        values += real(t, T.zoom) * read(at(residual, t, T.residual, ALIGN, rows) + columns, inside)
    return values, columns, in_columns


@triton.jit
def norm(
    x, bias, residual, gamma, beta, out, summed, rstd, t,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr, CENTRED: tl.constexpr,
):  # fmt: skip
    width = size(t, T.x, 1, ALIGN)
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        rows, in_rows = row_span(block * ROWS, size(t, T.x, 0), ROWS)
        mean = tl.zeros((ROWS, 1), tl.float32)
        if CENTRED:
            for _ in range(2):  # the second round takes out the rounding of the first
                total = tl.zeros((ROWS, 1), tl.float32)
                for first in range(0, width, COLUMNS):
                    values, columns, in_columns = _sum(x, bias, residual, t, rows, in_rows, first, COLUMNS, ALIGN)
                    total += tl.sum(tl.where(in_columns, values - mean, 0.0), 1)[:, None]
                mean += total / width.to(tl.float32)

        squares = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, width, COLUMNS):
            values, columns, in_columns = _sum(x, bias, residual, t, rows, in_rows, first, COLUMNS, ALIGN)
            values = tl.where(in_columns, values - mean, 0.0)
            squares += values * values
        scale = tl.rsqrt(tl.sum(squares, 1)[:, None] / width.to(tl.float32) + real(t, T.eps))
        if rstd is not None:
            write(rstd + rows, scale, in_rows)

        for first in range(0, width, COLUMNS):
            values, columns, in_columns = _sum(x, bias, residual, t, rows, in_rows, first, COLUMNS, ALIGN)
            if summed is not None:
                write(at(summed, t, T.summed, ALIGN, rows) + columns, values, in_rows & in_columns)
            values = (values - mean) * scale
            if gamma is not None:
                values *= read(gamma + columns, in_columns) + real(t, T.gamma_offset)
            if beta is not None:
                values += read(beta + columns, in_columns)
            write(at(out, t, T.out, ALIGN, rows) + columns, values, in_rows & in_columns)


KERNEL = Kernel(
    T,
    norm,
    lambda t: floats(t.x, t.residual, t.out) and t.kind in (NormKind.RMS, NormKind.LAYER) and not t.residual_after,
)
