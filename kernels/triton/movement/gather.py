"""out[b, o, i] = x[b, o, indices[b, i]], or zeros for an index out of range."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.tiles import at, blocks, copy_row, size
from atb_py.tiling.movement.gather import GatherTiling

T = offsets(GatherTiling, "x indices out")


@triton.jit
def gather(x, indices, out, t, COLUMNS: tl.constexpr, ALIGN: tl.constexpr):
    outer, count, inner = size(t, T.out, 1), size(t, T.out, 2), size(t, T.out, 3, ALIGN)
    across = tl.cdiv(inner, COLUMNS)
    # One row to a block: given a tile of gathered rows, Ascend ignores the mask of their columns.
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        plane, i = block // across // count, block // across % count
        b, o = plane // outer, plane % outer
        chosen = tl.load(at(indices, t, T.indices, 1, b, i)).to(tl.int64)
        exists = (chosen >= 0) & (chosen < size(t, T.x, 2))
        source, target = at(x, t, T.x, ALIGN, b, o, chosen), at(out, t, T.out, ALIGN, b, o, i)
        copy_row(source, exists, target, block % across * COLUMNS, inner, COLUMNS)


KERNEL = Kernel(T, gather, lambda t: t.x.dtype == t.out.dtype)
