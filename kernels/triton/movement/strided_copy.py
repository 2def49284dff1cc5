"""out = x, between any two layouts."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.strided import locate, tile_of
from atb_py.kernels.triton.common.tiles import blocks
from atb_py.tiling.movement.strided_copy import StridedCopyTiling

T = offsets(StridedCopyTiling, "x out")


@triton.jit
def strided_copy(
    x, out, t, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr, ROW_ALIGN: tl.constexpr,
    PARTS: tl.constexpr, STEP_0: tl.constexpr, STEP_1: tl.constexpr,
):  # fmt: skip
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        for part in tl.static_range(PARTS):
            plane, rows, columns, in_rows, in_columns = locate(t, block, T.out, ROWS, COLUMNS, ALIGN, ROW_ALIGN, part)
            inside = in_rows & in_columns
            sources = tile_of(x, t, plane, rows, columns, T.x, STEP_1, ALIGN, ROW_ALIGN)
            values = tl.load(sources, in_rows if STEP_1 == "0" else inside)
            tl.store(tile_of(out, t, plane, rows, columns, T.out, STEP_0, ALIGN, ROW_ALIGN), values, inside)


KERNEL = Kernel(T, strided_copy, lambda t: t.x.dtype == t.out.dtype)
