"""Reads the tiling, and moves tiles. Offsets are 64-bit; masks compare in 32 bits, which Ascend vectorizes."""

import importlib.util

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import offsets
from atb_py.tiling.base.spec import MAX_RANK
from atb_py.tiling.base.struct import Tiling

# The two Tritons cannot share an environment, so the one that is installed says what the kernels compile for.
FOR_ASCEND = tl.constexpr(importlib.util.find_spec("triton.backends.ascend") is not None)

_BASE = offsets(Tiling, "blocks finish_blocks")
_RANK, _SHAPE, _STRIDES = tl.constexpr(1), tl.constexpr(2), tl.constexpr(2 + MAX_RANK)


@triton.jit
def blocks(t):
    """The number of blocks in the tiling `t`, which the programs share out.

    >>> mine = range(tl.program_id(0), blocks(t), tl.num_programs(0))  # needs a kernel around it
    """
    return tl.load(t + _BASE.blocks)


@triton.jit
def finish_blocks(t):
    return tl.load(t + _BASE.finish_blocks)


@triton.jit
def turns(t):
    """How many blocks this program takes: its own, and every `num_programs`-th after it.

    CUDA's takes one, and the compiler then keeps nothing in registers for a next turn.
    """
    return tl.cdiv(blocks(t) - tl.program_id(0), tl.num_programs(0)) if FOR_ASCEND else 1


@triton.jit
def real(t, FIELD: tl.constexpr):
    """A float field of the tiling `t`.

    >>> eps = real(t, T.eps)  # needs a kernel around it
    """
    return tl.load(t + FIELD).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def rank(t, TENSOR: tl.constexpr):
    return tl.load(t + TENSOR + _RANK)


@triton.jit
def size(t, TENSOR: tl.constexpr, axis, ALIGN: tl.constexpr = 1):
    """The size of a tensor's axis, which ALIGN divides. Dividing and multiplying by it lets the compiler see so.

    >>> width = size(t, T.x, 1, ALIGN)  # needs a kernel around it
    """
    return tl.load(t + TENSOR + _SHAPE + axis) // ALIGN * ALIGN


@triton.jit
def stride(t, TENSOR: tl.constexpr, axis, ALIGN: tl.constexpr = 1):
    return tl.load(t + TENSOR + _STRIDES + axis) // ALIGN * ALIGN


@triton.jit
def at(x, t, TENSOR: tl.constexpr, ALIGN: tl.constexpr, i, j=None, k=None):
    """The address of x[i, j, k]. Each index is a scalar or a tile.

    >>> pointers = at(x, t, T.x, ALIGN, rows) + columns  # needs a kernel around it
    """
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
    """SIZE indices from `first` on, and which of them lie before `end`.

    >>> columns, inside = span(first, width, COLUMNS)  # needs a kernel around it
    """
    steps = tl.arange(0, SIZE)
    return tl.cast(first, tl.int64) + steps, steps < clamp(end - first, 0, SIZE).to(tl.int32)


@triton.jit
def part_of_span(first, end, SIZE: tl.constexpr, ALIGN: tl.constexpr, PART: tl.constexpr):
    """A `span` whose end may be any number. Part 0 is its whole vectors of ALIGN, and part 1 the few values left.

    >>> places, inside = part_of_span(first, count, COLUMNS, ALIGN, part)  # needs a kernel around it
    """
    whole = end // ALIGN * ALIGN
    if PART == 0:
        places, inside = span(first, whole, SIZE)
    else:
        places, inside = span(whole, tl.minimum(end, first + SIZE), ALIGN)
    return places, inside


@triton.jit
def row_span(first, end, SIZE: tl.constexpr):
    """As `span`, shaped [SIZE, 1].

    >>> rows, within_height = row_span(first, height, ROWS)  # needs a kernel around it
    """
    indices, inside = span(first, end, SIZE)
    return indices[:, None], inside[:, None]


@triton.jit
def column_span(first, end, SIZE: tl.constexpr):
    """As `span`, shaped [1, SIZE].

    >>> columns, within_width = column_span(first, width, COLUMNS)  # needs a kernel around it
    """
    indices, inside = span(first, end, SIZE)
    return indices[None, :], inside[None, :]


@triton.jit
def fetch(pointers, inside):
    """A tile, with zeros outside. Ascend is reported to leave stale values there, so they are selected away.

    On CUDA that would take the tile through registers, on its way to shared memory.

    >>> values = fetch(x + columns, inside)  # needs a kernel around it
    """
    if FOR_ASCEND:
        values = tl.load(pointers, inside)
        values = tl.where(inside, values, tl.zeros_like(values))
    else:
        values = tl.load(pointers, inside, other=0)
    return values


@triton.jit
def read(pointers, inside):
    """A tile as fp32, with zeros outside.

    >>> values = read(x + columns, inside)  # needs a kernel around it
    """
    if FOR_ASCEND:
        values = tl.where(inside, tl.load(pointers, inside).to(tl.float32), 0.0)
    else:
        values = fetch(pointers, inside).to(tl.float32)
    return values


@triton.jit
def write(pointers, values, inside):
    """Stores the part of a tile that is inside, rounded to the tensor's dtype.

    >>> write(out + columns, values, inside)  # needs a kernel around it
    """
    tl.store(pointers, values.to(pointers.dtype.element_ty), inside)


@triton.jit
def index(x, t, TENSOR: tl.constexpr, i):
    """One value of a vector of integers.

    >>> length = index(seq_len, t, T.seq_len, b)  # needs a kernel around it
    """
    return tl.load(at(x, t, TENSOR, 1, i)).to(tl.int64)


@triton.jit
def copy_row(source, exists, target, first, width, COLUMNS: tl.constexpr):
    """One tile of a row, or zeros if the source does not exist.

    >>> copy_row(at(x, t, T.x, ALIGN, i), i >= 0, out, first, width, COLUMNS)  # needs a kernel around it
    """
    columns, readable = span(first, width * exists.to(tl.int64), COLUMNS)
    values = fetch(source + columns, readable)
    columns, inside = span(first, width, COLUMNS)
    tl.store(target + columns, values, inside)
