"""The elementary functions that Triton's portable subset lacks."""

import triton
import triton.language as tl


@triton.jit
def sigmoid(x):
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1 + small)


@triton.jit
def tanh(x):
    small = tl.exp(-2 * tl.abs(x))
    far = tl.where(x < 0, small - 1, 1 - small) / (1 + small)
    # Near zero that difference cancels, and the series does not.
    square = x * x
    return tl.where(square < 0.01, x * (1 + square * (-1 / 3 + square * (2 / 15))), far)


@triton.jit
def turn_pairs(x):
    """(a, b) -> (-b, a), for each pair of neighbours in a row: a product with i."""
    a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(-b, a), (x.shape[0], x.shape[1]))


@triton.jit
def rotate(x, cos, sin, rotary, CHUNK: tl.constexpr):
    """x * cos + turn(x) * sin in the first `rotary` columns, where each pair of chunks (a, b) turns to (-b, a).

    A CHUNK of 0 is one of 1 that stays in a thread's registers.
    """
    columns = tl.arange(0, x.shape[1])[None, :]
    if CHUNK == 0:
        turned = turn_pairs(x)
    else:
        leads = columns // CHUNK == columns // (2 * CHUNK) * 2
        partners = tl.minimum(tl.where(leads, columns + CHUNK, columns - CHUNK), x.shape[1] - 1)
        turned = tl.gather(x, tl.broadcast_to(partners, (x.shape[0], x.shape[1])), 1) * tl.where(leads, -1.0, 1.0)
    return tl.where(columns < rotary.to(tl.int32), x * cos + turned * sin, x)
