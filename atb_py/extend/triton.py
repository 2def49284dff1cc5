"""What a kernel for CUDA and Ascend needs. It imports Triton."""

from atb_py.kernels.triton.common.functions import rotate, turn
from atb_py.kernels.triton.common.kernel import Kernel, offsets, whole_heads
from atb_py.kernels.triton.common.tiles import (
    at,
    blocks,
    column_span,
    copy_row,
    fetch,
    index,
    part_of_span,
    read,
    real,
    row_span,
    size,
    span,
    write,
)

__all__ = [
    "Kernel",
    "at",
    "blocks",
    "column_span",
    "copy_row",
    "fetch",
    "index",
    "offsets",
    "part_of_span",
    "read",
    "real",
    "rotate",
    "row_span",
    "size",
    "span",
    "turn",
    "whole_heads",
    "write",
]
