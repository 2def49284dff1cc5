"""out[b] = the last row of sequence b, or zeros if it has none."""

import triton
import triton.language as tl
from atb_py.extend.triton import Kernel, at, blocks, copy_row, fetch, index, offsets, size, span
from atb_py.tiling.pad import PadTiling

T = offsets(PadTiling, "x seq_len out")
_LENGTHS = tl.constexpr(128)  # summed at a time


@triton.jit
def pad(x, seq_len, out, t, COLUMNS: tl.constexpr, ALIGN: tl.constexpr):
    hidden = size(t, T.out, 1, ALIGN)
    across = tl.cdiv(hidden, COLUMNS)
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        b, first = block // across, block % across * COLUMNS
        length = index(seq_len, t, T.seq_len, b)
        end = length
        for earlier in range(0, b, _LENGTHS):
            places, before = span(earlier, b, _LENGTHS)
            end += tl.sum(fetch(at(seq_len, t, T.seq_len, 1, places), before).to(tl.int64))
        exists = (length > 0) & (end > 0) & (end <= size(t, T.x, 0))
        copy_row(at(x, t, T.x, ALIGN, end - 1), exists, at(out, t, T.out, ALIGN, b), first, hidden, COLUMNS)


KERNEL = Kernel(T, pad)
