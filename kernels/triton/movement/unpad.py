"""Joins right-padded token ids, and records how much padding came before each."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.tiles import at, blocks, clamp, index, size, span, write
from atb_py.tiling.movement.unpad import UnpadTiling

T = offsets(UnpadTiling, "input_ids cum_offsets token_num seq_len joined offsets_before padding_offset")


@triton.jit
def unpad(input_ids, cum_offsets, token_num, seq_len, joined, offsets_before, padding_offset, t, COLUMNS: tl.constexpr):
    width, room = size(t, T.input_ids, 1), size(t, T.joined, 0)
    zeros = tl.zeros((COLUMNS,), tl.int32)
    for b in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        length = clamp(index(seq_len, t, T.seq_len, b), 0, width)
        before = clamp(index(cum_offsets, t, T.cum_offsets, tl.maximum(b - 1, 0)), 0, b * width)
        tl.store(offsets_before + b, before.to(tl.int32))

        start = b * width - before
        for first in range(0, length, COLUMNS):
            columns, inside = span(first, length, COLUMNS)
            write(joined + start + columns, tl.load(at(input_ids, t, T.input_ids, 1, b) + columns, inside), inside)
            write(padding_offset + start + columns, zeros + before.to(tl.int32), inside)

        # Each sequence zeroes as much of the tail as it had padding.
        tail = clamp(index(token_num, t, T.token_num, 0), 0, room) + before
        end = tl.minimum(tail + width - length, room)
        for first in range(tail, end, COLUMNS):
            places, in_tail = span(first, end, COLUMNS)
            write(joined + places, zeros, in_tail)
            write(padding_offset + places, zeros, in_tail)


KERNEL = Kernel(T, unpad)
