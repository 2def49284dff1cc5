"""Joins right-padded token ids, and records how much padding came before each."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.tiles import blocks, clamp, index, part_of_span, size, span, stride, write
from atb_py.tiling.movement.unpad import UnpadTiling

T = offsets(UnpadTiling, "input_ids cum_offsets token_num seq_len joined offsets_before padding_offset")


@triton.jit
def unpad(
    input_ids, cum_offsets, token_num, seq_len, joined, offsets_before, padding_offset, t,
    COLUMNS: tl.constexpr, ALIGN: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    width, room = size(t, T.input_ids, 1), size(t, T.joined, 0)
    for b in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        length = clamp(index(seq_len, t, T.seq_len, b), 0, width)
        before = clamp(index(cum_offsets, t, T.cum_offsets, tl.maximum(b - 1, 0)), 0, b * width)
        tl.store(offsets_before + b, before.to(tl.int32))

        # Reading starts at the vector in which the row does, so a row of any width is read as vectors.
        row = b * stride(t, T.input_ids, 0)
        start = b * width - before - row
        for first in range(row // ALIGN * ALIGN, row + length, COLUMNS):
            for part in tl.static_range(PARTS):
                sources, inside = part_of_span(first // ALIGN * ALIGN, row + length, COLUMNS, ALIGN, part)
                ids = tl.load(input_ids + sources, inside)
                if ALIGN > 1:
                    inside &= sources >= row
                write(joined + start + sources, ids, inside)
                write(padding_offset + start + sources, tl.zeros(ids.shape, tl.int32) + before.to(tl.int32), inside)

        # Each sequence zeroes as much of the tail as it had padding.
        tail = clamp(index(token_num, t, T.token_num, 0), 0, room) + before
        end = tl.minimum(tail + width - length, room)
        zeros = tl.zeros((COLUMNS,), tl.int32)
        for first in range(tail, end, COLUMNS):
            places, in_tail = span(first, end, COLUMNS)
            write(joined + places, zeros, in_tail)
            write(padding_offset + places, zeros, in_tail)


KERNEL = Kernel(T, unpad)
