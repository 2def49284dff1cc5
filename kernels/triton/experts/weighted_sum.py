"""out[r] = the sum over i of weights[r, i] * parts[r, i], in the order of i."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.tiles import at, blocks, read, size, span, write
from atb_py.tiling.experts.weighted_sum import WeightedSumTiling

T = offsets(WeightedSumTiling, "parts weights out")


@triton.jit
def weighted_sum(parts, weights, out, t, COLUMNS: tl.constexpr, ALIGN: tl.constexpr):
    width = size(t, T.out, 1, ALIGN)
    across = tl.cdiv(width, COLUMNS)
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        row = block // across
        columns, inside = span(block % across * COLUMNS, width, COLUMNS)
        total = tl.zeros((COLUMNS,), tl.float32)
        for i in range(size(t, T.parts, 1)):
            share = tl.load(at(weights, t, T.weights, 1, row, i)).to(tl.float32)
            total += share * read(at(parts, t, T.parts, ALIGN, row, i) + columns, inside)
        write(at(out, t, T.out, ALIGN, row) + columns, total, inside)


KERNEL = Kernel(T, weighted_sum)
