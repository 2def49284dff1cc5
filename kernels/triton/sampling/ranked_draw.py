"""ATB's top-k, its top-p without the token that crosses p, and one draw. Sums are in fp64, as they decide a token."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.functions import log
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.tiles import at, blocks, fetch, real, size, span, write
from atb_py.tiling.sampling.ranked_draw import RankedDrawTiling

T = offsets(RankedDrawTiling, "values tokens counts keeps_ties p uniform noise token prob log_probs outside")


@triton.jit
def _wide(row, first, end, COLUMNS: tl.constexpr):
    places, inside = span(first, end, COLUMNS)
    return fetch(row + places, inside).to(tl.float32).to(tl.float64), places.to(tl.int32), inside


@triton.jit
def _kept(ranked, count, most, p, UP_TO_P: tl.constexpr, KEEPS_TIES: tl.constexpr, COLUMNS: tl.constexpr):
    """How many tokens there are before the first that is refused, and their mass."""
    kept, total, before = count, tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    edge = tl.load(ranked + tl.minimum(most, count) - 1).to(tl.float64)
    for first in range(0, count, COLUMNS):
        probs, places, _ = _wide(ranked, first, count, COLUMNS)
        mass = before + tl.cumsum(probs, 0)
        in_top_k = (places < most) | (probs == edge) if KEEPS_TIES else places < most
        admitted = (places == 0) | (in_top_k & (mass <= p if UP_TO_P else mass < p))
        kept = tl.minimum(kept, tl.min(tl.where(admitted, count, places), 0))
        total, before = total + tl.sum(tl.where(places < kept, probs, 0.0), 0), before + tl.sum(probs, 0)
    return kept, total


@triton.jit
def _first_to_reach(ranked, kept, target, COLUMNS: tl.constexpr):
    place, before = kept * 0, tl.zeros((), tl.float64)
    for first in range(0, kept, COLUMNS):
        probs, _, inside = _wide(ranked, first, kept, COLUMNS)
        place += tl.sum((inside & (before + tl.cumsum(probs, 0) < target)).to(tl.int32), 0)
        before += tl.sum(probs, 0)
    return tl.minimum(place, kept - 1)


@triton.jit
def _fastest(ranked, kept, noise, COLUMNS: tl.constexpr):
    """The winner of a race in which each token's time is its noise over its probability."""
    place, best = kept * 0, tl.full((), float("-inf"), tl.float64)
    for first in range(0, kept, COLUMNS):
        probs, places, inside = _wide(ranked, first, kept, COLUMNS)
        times, _, _ = _wide(noise, first, kept, COLUMNS)
        speeds = probs / times
        speeds = tl.where(inside, tl.where(speeds == speeds, speeds, 0.0), float("-inf"))
        top = tl.max(speeds, 0)
        place = tl.where(top > best, tl.min(tl.where(speeds == top, places, kept), 0), place)
        best = tl.maximum(best, top)
    return place


@triton.jit
def ranked_draw(
    values, tokens, counts, p, uniform, noise, token, prob, log_probs, t,
    COLUMNS: tl.constexpr, KEEPS_TIES: tl.constexpr,
):  # fmt: skip
    for b in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        ranked, own_counts = at(values, t, T.values, 1, b), at(counts, t, T.counts, 1, b)
        count, most = tl.load(own_counts), tl.load(own_counts + 1)
        limit = tl.load(at(p, t, T.p, 1, b)).to(tl.float32).to(tl.float64)
        kept, total = _kept(ranked, count, most, limit, noise is not None, KEEPS_TIES, COLUMNS)
        if noise is None:
            target = tl.load(at(uniform, t, T.uniform, 1, b)).to(tl.float32) * total
            place = _first_to_reach(ranked, kept, target, COLUMNS)
        else:
            place = _fastest(ranked, kept, at(noise, t, T.noise, 1, b), COLUMNS)
        tl.store(at(token, t, T.token, 1, b), tl.load(at(tokens, t, T.tokens, 1, b) + place))
        tl.store(at(prob, t, T.prob, 1, b), tl.load(ranked + place).to(prob.dtype.element_ty))
        if log_probs is not None:
            for first in range(0, size(t, T.log_probs, 1), COLUMNS):
                probs, _, is_kept = _wide(ranked, first, kept, COLUMNS)
                logs = tl.where(is_kept, log((probs / total).to(tl.float32)), real(t, T.outside))
                columns, inside = span(first, size(t, T.log_probs, 1), COLUMNS)
                write(at(log_probs, t, T.log_probs, 1, b) + columns, logs, inside)


KERNEL = Kernel(T, ranked_draw)
