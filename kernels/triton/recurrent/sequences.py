"""Where a recurrent kernel finds a sequence's new tokens and its state. Both are clamped to the tensors."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.tiles import clamp, index, size


@triton.jit
def find_sequence(
    query_start_loc, seq_lens, state_ids, t, sequence, tokens, rows,
    STARTS: tl.constexpr, LENGTHS: tl.constexpr, IDS: tl.constexpr,
):  # fmt: skip
    """Its first token and their end, its row or else -1, and 1 if that row holds earlier tokens or else 0.

    Tokens that belong to no sequence come last, as one more that has no row.
    """
    first = clamp(index(query_start_loc, t, STARTS, sequence), 0, tokens)
    end, row, continues = tokens, tl.cast(-1, tl.int64), tl.cast(0, tl.int64)
    if sequence < size(t, LENGTHS, 0):
        end = clamp(index(query_start_loc, t, STARTS, sequence + 1), first, tokens)
        row = index(state_ids, t, IDS, sequence)
        row = tl.where((row >= 0) & (row < rows) & (first < end), row, -1)
        continues = (index(seq_lens, t, LENGTHS, sequence) > end - first).to(tl.int64)
    return first, end, row, continues
