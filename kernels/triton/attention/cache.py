"""A token's place in a paged cache, and the copy of its heads."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.tiles import at, column_span, index, read, row_span, size, stride, write


@triton.jit
def cache_line(cache, slots, t, token, CACHE: tl.constexpr, SLOTS: tl.constexpr, ALIGN: tl.constexpr):
    """The address of the token's first head, and the heads to store there: none, for a slot outside the cache."""
    slot, lines = index(slots, t, SLOTS, token), size(t, CACHE, 1)
    exists = (slot >= 0) & (slot < size(t, CACHE, 0) * lines)
    lines = tl.maximum(lines, 1)
    return at(cache, t, CACHE, ALIGN, slot // lines, slot % lines), size(t, CACHE, 2) * exists.to(tl.int64)


@triton.jit
def store_token(
    x, cache, slots, t, token, X: tl.constexpr, CACHE: tl.constexpr, SLOTS: tl.constexpr,
    HEADS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    line, count = cache_line(cache, slots, t, token, CACHE, SLOTS, ALIGN)
    columns, in_columns = column_span(0, size(t, X, 2, ALIGN), COLUMNS)
    for first in range(0, count, HEADS):
        heads, in_heads = row_span(first, count, HEADS)
        values = read(at(x, t, X, ALIGN, token, heads) + columns, in_heads & in_columns)
        write(line + heads * stride(t, CACHE, 2, ALIGN) + columns, values, in_heads & in_columns)
