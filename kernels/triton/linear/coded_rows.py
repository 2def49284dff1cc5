"""out[i] = the values of row indices[i] of a quantized weight, or zeros for an index out of range."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.tiles import at, blocks, column_span, index, size, write
from atb_py.kernels.triton.linear.unpacking import numbers, scaled
from atb_py.tiling.linear.coded_rows import CodedRowsTiling

T = offsets(CodedRowsTiling, "weight scales fine_scales mins fine_mins format decoding indices out")


@triton.jit
def coded_rows(
    weight, scales, fine_scales, mins, fine_mins, indices, out, t,
    DEPTH: tl.constexpr, KIND: tl.constexpr, STEP: tl.constexpr, SPAN: tl.constexpr,
    ALIGN: tl.constexpr, WEIGHT_ALIGN: tl.constexpr, SPANS_ALIGN: tl.constexpr,
):  # fmt: skip
    depth = size(t, T.out, 1, ALIGN)
    across = tl.cdiv(depth, DEPTH)
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        token, first = block // across, (block % across).to(tl.int32) * DEPTH
        chosen = index(indices, t, T.indices, token)
        exists = (chosen >= 0) & (chosen < size(t, T.weight, 1))
        row = tl.zeros((1, 1), tl.int64) + tl.where(exists, chosen, 0)
        values = numbers(weight, t, 0, row, first, DEPTH, KIND, STEP, WEIGHT_ALIGN)
        values = scaled(values, scales, fine_scales, mins, fine_mins, t, row, first, SPAN, SPANS_ALIGN)
        columns, inside = column_span(first, depth, DEPTH)
        write(at(out, t, T.out, ALIGN, token) + columns, tl.where(exists, values, 0.0), inside)


KERNEL = Kernel(T, coded_rows)
