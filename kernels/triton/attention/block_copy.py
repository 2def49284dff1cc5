"""In both caches, block src[i] is copied to the blocks dst[cum_sum[i - 1] : cum_sum[i]]. A bad block is skipped."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.tiles import at, blocks, column_span, fetch, index, row_span, size
from atb_py.tiling.attention.block_copy import BlockCopyTiling

T = offsets(BlockCopyTiling, "key_cache value_cache src dst cum_sum")


@triton.jit
def _range_of(cum_sum, t, destination):
    """The first whose end lies beyond the destination, by bisection."""
    low, high = tl.cast(0, tl.int64), size(t, T.cum_sum, 0)
    while low < high:
        middle = (low + high) // 2
        passed = index(cum_sum, t, T.cum_sum, middle) <= destination
        low, high = tl.where(passed, middle + 1, low), tl.where(passed, high, middle)
    return low


@triton.jit
def _copy_head(
    cache, t, CACHE: tl.constexpr, source, target, head, count,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    for first_line in range(0, count, ROWS):
        lines, in_lines = row_span(first_line, count, ROWS)
        for first in range(0, size(t, CACHE, 3, ALIGN), COLUMNS):
            columns, in_columns = column_span(first, size(t, CACHE, 3, ALIGN), COLUMNS)
            values = fetch(at(cache, t, CACHE, ALIGN, source, lines, head) + columns, in_lines & in_columns)
            tl.store(at(cache, t, CACHE, ALIGN, target, lines, head) + columns, values, in_lines & in_columns)


@triton.jit
def block_copy(
    key_cache, value_cache, src, dst, cum_sum, t, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr
):
    pages, heads = size(t, T.key_cache, 0), size(t, T.key_cache, 2)
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        destination, head = block // heads, block % heads
        own = _range_of(cum_sum, t, destination)
        if own < size(t, T.src, 0):
            source, target = index(src, t, T.src, own), index(dst, t, T.dst, destination)
            exist = (tl.minimum(source, target) >= 0) & (tl.maximum(source, target) < pages)
            count = size(t, T.key_cache, 1) * exist.to(tl.int64)
            _copy_head(key_cache, t, T.key_cache, source, target, head, count, ROWS, COLUMNS, ALIGN)
            _copy_head(value_cache, t, T.value_cache, source, target, head, count, ROWS, COLUMNS, ALIGN)


KERNEL = Kernel(T, block_copy)
