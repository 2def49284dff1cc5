"""Finds a floor that top-k or top-p cannot go below, by bisection, and ranks the tokens from there up by counting."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.ranking import OUT, keys_of, values_of
from atb_py.kernels.triton.common.tiles import (
    at,
    blocks,
    clamp,
    fetch,
    finish_blocks,
    index,
    read,
    size,
    span,
)
from atb_py.tiling.sampling.shortlist import ShortlistTiling

T = offsets(ShortlistTiling, "probs k p topk keys ids counts values tokens")

_FEW = tl.constexpr(1024)  # to rank so many is quicker than to read the row again
_MARGIN = tl.constexpr(1e-3)  # of p, for the rounding of a sum in fp32
_OTHERS = tl.constexpr(512)  # compared with at a time
_WIDEST = 1 << 20  # a row of ties costs the square of its width


@triton.jit
def _survey(row, width, floor, COLUMNS: tl.constexpr):
    """The count and the sum of the probabilities whose keys reach the floor."""
    count, mass = tl.zeros((COLUMNS,), tl.int32), tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, width, COLUMNS):
        columns, inside = span(first, width, COLUMNS)
        probs = read(row + columns, inside)
        reach = inside & (keys_of(probs) >= floor)
        count, mass = count + reach.to(tl.int32), mass + tl.where(reach, probs, 0.0)
    return tl.sum(count, 0), tl.sum(mass, 0)


@triton.jit
def _floor(row, width, most, p, COLUMNS: tl.constexpr):
    low, high, count = tl.full((), OUT, tl.int64), tl.full((), 2**31 - 1, tl.int64), width.to(tl.int32)
    while (low < high) & (count > _FEW):
        middle = low + (high - low + 1) // 2
        above, mass = _survey(row, width, middle.to(tl.int32), COLUMNS)
        enough = (above >= most) | ((above > 0) & (mass > p + tl.abs(p) * _MARGIN))
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
        count = tl.where(enough, above, count)
    return low.to(tl.int32)


@triton.jit
def shortlist(probs, k, p, keys, ids, counts, t, COLUMNS: tl.constexpr, ALIGN: tl.constexpr):
    width = size(t, T.probs, 1, ALIGN)
    for b in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        row = at(probs, t, T.probs, ALIGN, b)
        most = tl.load(t + T.topk) if k is None else clamp(index(k, t, T.k, b), 0, width - 1) + 1
        floor = _floor(row, width, most, tl.load(at(p, t, T.p, 1, b)).to(tl.float32), COLUMNS)
        count = tl.zeros((), tl.int32)
        for first in range(0, width, COLUMNS):
            columns, inside = span(first, width, COLUMNS)
            own = keys_of(read(row + columns, inside))
            reach = inside & (own >= floor)
            places = count + tl.cumsum(reach.to(tl.int32), 0) - 1
            tl.store(at(keys, t, T.keys, 1, b) + places, own, reach)
            tl.store(at(ids, t, T.ids, 1, b) + places, columns.to(tl.int32), reach)
            count += tl.sum(reach.to(tl.int32), 0)
        tl.store(at(counts, t, T.counts, 1, b), count)
        tl.store(at(counts, t, T.counts, 1, b) + 1, most.to(tl.int32))


@triton.jit
def rank_shortlist(keys, ids, counts, values, tokens, t, SHARES: tl.constexpr, ROWS: tl.constexpr):
    for block in range(tl.program_id(0), finish_blocks(t), tl.num_programs(0)):
        b = block // SHARES
        row, count = at(keys, t, T.keys, 1, b), tl.load(at(counts, t, T.counts, 1, b))
        for first in range(block % SHARES * ROWS, count, SHARES * ROWS):
            places, inside = span(first, count, ROWS)
            own, ranks = fetch(row + places, inside), tl.zeros((ROWS,), tl.int32)
            for start in range(0, count, _OTHERS):
                their_places, in_others = span(start, count, _OTHERS)
                others = tl.where(in_others, fetch(row + their_places, in_others), OUT)[None, :]
                earlier = their_places.to(tl.int32)[None, :] < places.to(tl.int32)[:, None]
                ranks += tl.sum((others > own[:, None] - earlier.to(tl.int32)).to(tl.int32), 1)  # an earlier tie too
            tl.store(at(values, t, T.values, 1, b) + ranks, values_of(own), inside)
            tl.store(at(tokens, t, T.tokens, 1, b) + ranks, fetch(at(ids, t, T.ids, 1, b) + places, inside), inside)


KERNEL = Kernel(T, shortlist, lambda t: t.probs.shape[1] <= _WIDEST, finish=rank_shortlist)
