"""Draws a token from each row of logits. Top-k and top-p are floors on the score, found by bisection.

A score is (logit - peak) / temperature, and its weight is exp(score).
"""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.tiles import at, blocks, read, size, span
from atb_py.tiling.sampling.choose import ChooseTiling

T = offsets(ChooseTiling, "logits draws out")

_WEIGHTLESS = tl.constexpr(-87.0)  # below this score, a weight is no normal fp32 number
_LARGEST = tl.constexpr(3.4028234e38)


@triton.jit
def _logits(row, first, width, COLUMNS: tl.constexpr):
    columns, inside = span(first, width, COLUMNS)
    return tl.where(inside, read(row + columns, inside), float("-inf"))


@triton.jit
def _likeliest(row, width, COLUMNS: tl.constexpr):
    """The largest logit, with NaN taken for infinity, and the first place that has it."""
    peaks, places = tl.full((COLUMNS,), float("-inf"), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, width, COLUMNS):
        values = _logits(row, first, width, COLUMNS)
        values = tl.where(values == values, values, float("inf"))
        places = tl.where(values > peaks, tl.cast(first, tl.float32), places)
        peaks = tl.maximum(peaks, values)
    peak = tl.max(peaks, 0)
    places += tl.arange(0, COLUMNS).to(tl.float32)
    return peak, tl.min(tl.where(peaks == peak, places, float("inf")), 0).to(tl.int32)


@triton.jit
def _survey(row, width, peak, scale, floor, WEIGHED: tl.constexpr, COLUMNS: tl.constexpr):
    """The weight or the count of the scores from `floor` up, the least of them, and the largest of the others."""
    total, least = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    next_below = tl.full((COLUMNS,), float("-inf"), tl.float32)
    for first in range(0, width, COLUMNS):
        scores = (_logits(row, first, width, COLUMNS) - peak) * scale
        if WEIGHED:
            total += tl.where(scores >= floor, tl.exp(scores), 0.0)
        else:
            total += tl.where(scores >= floor, 1.0, 0.0)
        least = tl.minimum(least, tl.where(scores >= floor, scores, 0.0))
        next_below = tl.maximum(next_below, tl.where(scores >= floor, float("-inf"), scores))
    return tl.sum(total, 0), tl.min(least, 0), tl.max(next_below, 0)


@triton.jit
def _raised(row, width, peak, scale, floor, wanted, WEIGHED: tl.constexpr, COLUMNS: tl.constexpr):
    """The highest floor that keeps so much. Each bound moves on to a score, so the search ends when they meet."""
    ceiling = floor * 0
    while floor < ceiling:
        middle = (floor + ceiling) / 2
        middle = tl.where(middle > floor, middle, ceiling)
        kept, least, next_below = _survey(row, width, peak, scale, middle, WEIGHED, COLUMNS)
        floor, ceiling = tl.where(kept >= wanted, least, floor), tl.where(kept >= wanted, ceiling, next_below)
    return floor


@triton.jit
def _weights(row, first, width, peak, scale, floor, COLUMNS: tl.constexpr):
    scores = (_logits(row, first, width, COLUMNS) - peak) * scale
    return tl.where(scores >= floor, tl.exp(scores), 0.0)


@triton.jit
def _drawn(row, width, peak, scale, floor, uniform, COLUMNS: tl.constexpr):
    """Finds the tile, and then halves it. No step goes where there is no weight, however the sums round."""
    total, _, _ = _survey(row, width, peak, scale, floor, True, COLUMNS)
    ahead, rest, start = uniform * total, total * 0, width * 0
    for first in range(0, width, COLUMNS):
        weight = tl.sum(_weights(row, first, width, peak, scale, floor, COLUMNS), 0)
        reached = (weight > 0) & (ahead >= 0)
        start, rest = tl.where(reached, first, start), tl.where(reached, ahead, rest)
        ahead -= weight
    weights, places = _weights(row, start, width, peak, scale, floor, COLUMNS), tl.arange(0, COLUMNS).to(tl.float32)
    place, half = total * 0, total * 0 + COLUMNS // 2
    while half >= 1:
        left = tl.sum(tl.where((places >= place) & (places < place + half), weights, 0.0), 0)
        right = tl.sum(tl.where((places >= place + half) & (places < place + 2 * half), weights, 0.0), 0)
        onwards = (right > 0) & (rest >= left)
        place, rest = tl.where(onwards, place + half, place), tl.where(onwards, rest - left, rest)
        half /= 2
    return start.to(tl.int32) + place.to(tl.int32)


@triton.jit
def choose(logits, draws, out, t, COLUMNS: tl.constexpr, ALIGN: tl.constexpr):
    width = size(t, T.logits, 1, ALIGN)
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        row, draw = at(logits, t, T.logits, ALIGN, block), at(draws, t, T.draws, 1, block)
        temperature, min_p, top_k, top_p = tl.load(draw), tl.load(draw + 1), tl.load(draw + 2), tl.load(draw + 3)
        peak, token = _likeliest(row, width, COLUMNS)
        finite = tl.abs(peak) <= _LARGEST
        if finite & (temperature > 0):
            scale, floor = 1 / tl.maximum(temperature, 1e-30), tl.maximum(tl.log(min_p), _WEIGHTLESS)
            if top_k > 0:
                floor = _raised(row, width, peak, scale, floor, top_k, False, COLUMNS)
            if top_p < 1:
                total, _, _ = _survey(row, width, peak, scale, floor, True, COLUMNS)
                floor = _raised(row, width, peak, scale, floor, top_p * total, True, COLUMNS)
            token = _drawn(row, width, peak, scale, floor, tl.load(draw + 4), COLUMNS)
        tl.store(at(out, t, T.out, 1, block), tl.where(finite, token, -1))


KERNEL = Kernel(T, choose, lambda t: t.logits.shape[1] <= 1 << 24)  # places are held as floats, which Ascend vectorizes
