"""How a tile's products become scores. Row r of a tile is token r / HEADS, and head r % HEADS."""

import triton
import triton.language as tl
from atb_py.kernels.triton.attention.sequences import T
from atb_py.kernels.triton.common.functions import tanh
from atb_py.kernels.triton.common.kernel import offsets
from atb_py.kernels.triton.common.tiles import FOR_ASCEND, at, read, real, size, span, stride
from atb_py.tiling.attention.scoring import Scoring

S = offsets(Scoring, "scale causal window window_after soft_cap clamps clamp_min clamp_max sqrt_distance mask_kind")
HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def sight(t, query, queries, keys, TOKENS: tl.constexpr):
    """(diagonal, reach): token i of the tile that begins at `query` sees `reach` keys, up to `diagonal + i`."""
    causal, window = tl.load(t + T.scoring + S.causal), tl.load(t + T.scoring + S.window)
    after = tl.minimum(tl.load(t + T.scoring + S.window_after), queries)
    diagonal = tl.where(causal == 0, keys - 1, keys - queries + query + after)
    return diagonal, tl.where(window == 0, keys + TOKENS, tl.minimum(window, keys + TOKENS)) + after


@triton.jit
def by_row(vector, first_head, end_head, TOKENS: tl.constexpr, HEADS: tl.constexpr):
    """Each row's value, from a contiguous vector with one for each head."""
    heads = tl.arange(0, TOKENS * HEADS) % HEADS
    if FOR_ASCEND:  # whose compiler fails on a load of these as a tile
        values = tl.zeros((TOKENS * HEADS,), tl.float32)
        for head in tl.static_range(HEADS):
            value = tl.load(vector + tl.minimum(first_head + head, end_head - 1)).to(tl.float32)
            values = tl.where(heads == head, value, values)
    else:
        values = read(vector + first_head + heads, first_head + heads < end_head)
    return values


@triton.jit
def scaled(products, t, CAPPED: tl.constexpr, CLAMPED: tl.constexpr):
    scoring = t + T.scoring
    scores = products * real(scoring, S.scale)
    if CAPPED:
        scores = real(scoring, S.soft_cap) * tanh(scores * (1 / real(scoring, S.soft_cap)))
    if CLAMPED:  # unlike a minimum and a maximum, the comparisons keep a NaN
        scores = tl.where(scores < real(scoring, S.clamp_min), real(scoring, S.clamp_min), scores)
        scores = tl.where(scores > real(scoring, S.clamp_max), real(scoring, S.clamp_max), scores)
    return scores


@triton.jit
def with_alibi(scores, slopes, behind, SQRT_DISTANCE: tl.constexpr):
    distance = tl.maximum(behind.to(tl.float32), 0.0)
    return scores - tl.abs(slopes)[:, None] * (tl.sqrt(distance) if SQRT_DISTANCE else distance)


@triton.jit
def with_mask(scores, mask, t, sequence, query, heads, in_heads, position, TOKENS: tl.constexpr, KIND: tl.constexpr):
    shared = stride(t, T.mask, 2) == 0  # one row serves any number of queries
    queries, in_queries = span(query, tl.where(shared, query + TOKENS, size(t, T.mask, 2)), TOKENS)
    keys, in_keys = span(position, size(t, T.mask, 3), scores.shape[1])
    places = at(mask, t, T.mask, 1, sequence, heads, queries[:, None, None]) + keys[None, None, :]
    values = read(places, in_queries[:, None, None] & in_heads & in_keys[None, None, :])
    values = tl.reshape(values, (scores.shape[0], scores.shape[1]))
    if KIND == "ZERO_HIDES":
        values = tl.where(values == 0, HIDDEN, 0.0)
    elif KIND == "ONE_HIDES":
        values = tl.where(values == 0, 0.0, HIDDEN)
    return scores + values
