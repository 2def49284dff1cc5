"""Tiles of the last two axes of tensors that have one shape, and any rank and strides."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.tiles import part_of_span, rank, row_span, size, stride


@triton.jit
def locate(
    t, block, SHAPE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr, ROW_ALIGN: tl.constexpr, PART: tl.constexpr,
):  # fmt: skip
    """A block's flat index over the leading axes, its rows and its columns, and which of those exist."""
    last = rank(t, SHAPE) - 1
    count, width = size(t, SHAPE, last - 1, ROW_ALIGN), size(t, SHAPE, last)
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(count, ROWS)
    rows, in_rows = row_span(block // across % down * ROWS, count, ROWS)
    columns, in_columns = part_of_span(block % across * COLUMNS, width, COLUMNS, ALIGN, PART)
    return block // across // down, rows, columns[None, :], in_rows, in_columns[None, :]


@triton.jit
def tile_of(
    x, t, plane, rows, columns, TENSOR: tl.constexpr, STEP: tl.constexpr, ALIGN: tl.constexpr, ROW_ALIGN: tl.constexpr
):
    """Addresses. STEP is the last stride: "0", which gives one column to broadcast, "1", or "n" for any other.

    "t" is an "n" whose rows are neighbours, as in a transpose.
    """
    last, offset = rank(t, TENSOR) - 1, tl.cast(0, tl.int64)
    for behind in range(2, last + 1):
        offset += plane % size(t, TENSOR, last - behind) * stride(t, TENSOR, last - behind)
        plane //= size(t, TENSOR, last - behind)
    if STEP == "1":
        places = x + offset // ALIGN * ALIGN + rows * stride(t, TENSOR, last - 1, ALIGN) + columns
    elif STEP == "t":
        places = x + offset // ROW_ALIGN * ROW_ALIGN + columns * stride(t, TENSOR, last, ROW_ALIGN) + rows
    elif STEP == "0":
        places = x + offset + rows * stride(t, TENSOR, last - 1)
    else:
        places = x + offset + rows * stride(t, TENSOR, last - 1) + columns * stride(t, TENSOR, last)
    return places
