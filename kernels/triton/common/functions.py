"""The elementary functions that Triton's portable subset lacks."""

import triton
import triton.language as tl


@triton.jit
def sigmoid(x):
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1 + small)


@triton.jit
def log(x):
    # CUDA's library takes a subnormal number for zero.
    tiny = tl.abs(x) < 1e-30
    return tl.log(tl.where(tiny, x * 4294967296.0, x)) - tl.where(tiny, 22.18070977791825, 0.0)


@triton.jit
def softplus(x):
    small = tl.exp(-tl.abs(x))
    # Rounding 1 + small would lose what the series keeps.
    rest = tl.where(small < 0.01, small * (1 + small * (-1 / 2 + small * (1 / 3))), tl.log(1 + small))
    return tl.where(x > 0, x, 0.0) + rest


@triton.jit
def tanh(x):
    small = tl.exp(-2 * tl.abs(x))
    far = tl.where(x < 0, small - 1, 1 - small) / (1 + small)
    # Near zero that difference cancels, and the series does not.
    square = x * x
    return tl.where(square < 0.01, x * (1 + square * (-1 / 3 + square * (2 / 15))), far)


@triton.jit
def turn(x, CHUNK: tl.constexpr):
    """(a, b) -> (-b, a), for each pair of chunks in a row. CHUNK is a power of two; at 1, this is a product with i.

    >>> turned = turn(rows, 1)  # needs a kernel around it; rows is [ROWS, COLUMNS]
    """
    if CHUNK == 1:
        a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        turned = tl.join(-b, a)
    else:
        pairs = tl.reshape(x, (x.shape[0], x.shape[1] // (2 * CHUNK), 2, CHUNK))
        a, b = tl.split(tl.permute(pairs, (0, 1, 3, 2)))
        turned = tl.permute(tl.join(-b, a), (0, 1, 3, 2))
    return tl.reshape(turned, (x.shape[0], x.shape[1]))


@triton.jit
def rotate(x, cos, sin, rotary, CHUNK: tl.constexpr, GATHER: tl.constexpr):
    """x * cos + turn(x) * sin in the first `rotary` columns. Gathering each value's partner works for any CHUNK.

    >>> heads = rotate(heads, cos, sin, rotary, CHUNK, GATHER)  # needs a kernel around it; heads is [HEADS, COLUMNS]
    """
    columns = tl.arange(0, x.shape[1])[None, :]
    if GATHER:
        leads = columns // CHUNK == columns // (2 * CHUNK) * 2
        partners = tl.minimum(tl.where(leads, columns + CHUNK, columns - CHUNK), x.shape[1] - 1)
        turned = tl.gather(x, tl.broadcast_to(partners, (x.shape[0], x.shape[1])), 1) * tl.where(leads, -1.0, 1.0)
    else:
        turned = turn(x, CHUNK)
    return tl.where(columns < rotary.to(tl.int32), x * cos + turned * sin, x)
