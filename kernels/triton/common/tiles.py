"""Reads the tiling, and moves tiles. Offsets are 64-bit; masks compare in 32 bits, which Ascend vectorizes."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import offsets
from atb_py.tiling.base.spec import MAX_RANK
from atb_py.tiling.base.struct import Tiling

_BASE = offsets(Tiling, "blocks finish_blocks")
_RANK, _SHAPE, _STRIDES = tl.constexpr(1), tl.constexpr(2), tl.constexpr(2 + MAX_RANK)


@triton.jit
def blocks(t):
    return tl.load(t + _BASE.blocks)


@triton.jit
def finish_blocks(t):
    return tl.load(t + _BASE.finish_blocks)


@triton.jit
def real(t, FIELD: tl.constexpr):
    return tl.load(t + FIELD).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def rank(t, TENSOR: tl.constexpr):
    return tl.load(t + TENSOR + _RANK)


@triton.jit
def size(t, TENSOR: tl.constexpr, axis, ALIGN: tl.constexpr = 1):
    """ALIGN divides the result. Dividing and multiplying by it lets the compiler see so."""
    return tl.load(t + TENSOR + _SHAPE + axis) // ALIGN * ALIGN


@triton.jit
def stride(t, TENSOR: tl.constexpr, axis, ALIGN: tl.constexpr = 1):
    return tl.load(t + TENSOR + _STRIDES + axis) // ALIGN * ALIGN


@triton.jit
def at(x, t, TENSOR: tl.constexpr, ALIGN: tl.constexpr, i, j=None, k=None):
    """The address of x[i, j, k]. Each index is a scalar or a tile."""
    x += i * stride(t, TENSOR, 0, ALIGN)
    if j is not None:
        x += j * stride(t, TENSOR, 1, ALIGN)
    if k is not None:
        x += k * stride(t, TENSOR, 2, ALIGN)
    return x


@triton.jit
def clamp(value, least, most):
    return tl.maximum(tl.minimum(value, most), least)


@triton.jit
def span(first, end, SIZE: tl.constexpr):
    """SIZE indices from `first` on, and which of them lie before `end`."""
    steps = tl.arange(0, SIZE)
    return tl.cast(first, tl.int64) + steps, steps < clamp(end - first, 0, SIZE).to(tl.int32)


@triton.jit
def row_span(first, end, SIZE: tl.constexpr):
    indices, inside = span(first, end, SIZE)
    return indices[:, None], inside[:, None]


@triton.jit
def column_span(first, end, SIZE: tl.constexpr):
    indices, inside = span(first, end, SIZE)
    return indices[None, :], inside[None, :]


@triton.jit
def fetch(pointers, inside):
    """A tile, with zeros outside. Ascend is reported to leave stale values there, so they are selected away."""
    values = tl.load(pointers, inside)
    return tl.where(inside, values, tl.zeros_like(values))


@triton.jit
def read(pointers, inside):
    return tl.where(inside, tl.load(pointers, inside).to(tl.float32), 0.0)


@triton.jit
def write(pointers, values, inside):
    tl.store(pointers, values.to(pointers.dtype.element_ty), inside)


@triton.jit
def index(x, t, TENSOR: tl.constexpr, i):
    """One value of a vector of integers."""
    return tl.load(at(x, t, TENSOR, 1, i)).to(tl.int64)


@triton.jit
def copy_row(source, exists, target, first, width, COLUMNS: tl.constexpr):
    """One tile of a row, or zeros if the source does not exist."""
    columns, readable = span(first, width * exists.to(tl.int64), COLUMNS)
    values = fetch(source + columns, readable)
    columns, inside = span(first, width, COLUMNS)
    tl.store(target + columns, values, inside)
