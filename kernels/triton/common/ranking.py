"""Ranks the values of a tile. Of equal values the first ranks higher, and NaN above all, as in torch."""

import triton
import triton.language as tl

OUT = tl.constexpr(-(2**31))  # a key below that of any value
_HIGHEST = tl.constexpr(2**31 - 1)


@triton.jit
def keys_of(values):
    """Integers in the order of fp32 values."""
    bits = tl.where(values == 0, 0.0, values).to(tl.int32, bitcast=True)
    return tl.where(values == values, tl.where(bits < 0, bits ^ _HIGHEST, bits), _HIGHEST)


@triton.jit
def values_of(keys):
    return tl.where(keys < 0, keys ^ _HIGHEST, keys).to(tl.float32, bitcast=True)


@triton.jit
def best_in_rows(keys, places):
    """Each row's highest key, and the first of its places, as columns."""
    best = tl.max(keys, 1)[:, None]
    return best, tl.min(tl.where(keys == best, places, _HIGHEST), 1)[:, None]


@triton.jit
def first_best(keys, places):
    """The first place of the highest key in the whole tile."""
    best = tl.max(tl.max(keys, 1), 0)
    return tl.min(tl.min(tl.where(keys == best, places, _HIGHEST), 1), 0)
