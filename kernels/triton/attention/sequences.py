"""Where attention finds a tile of queries and its keys, in the three layouts. Lengths are clamped to the tensors."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import offsets
from atb_py.kernels.triton.common.tiles import at, clamp, fetch, index, size, span
from atb_py.tiling.attention.attention import AttentionTiling

T = offsets(
    AttentionTiling,
    "q k v mask q_lens query_start_loc kv_lens block_table out "
    "scoring sinks q_rope k_rope slopes values_in_keys splits",
)
_SEQUENCES = tl.constexpr(128)  # searched at a time


@triton.jit
def _lengths(pointers, inside, most):
    return clamp(fetch(pointers, inside), 0, most.to(tl.int32)).to(tl.int32)


@triton.jit
def _search(q_lens, query_start_loc, kv_lens, t, tile, TOKENS: tl.constexpr):
    """Of the sequences that end before this tile: their number, and the sums of their tiles, queries and keys."""
    tokens, count = size(t, T.q, 1), size(t, T.kv_lens, 0)
    zero = tl.cast(0, tl.int64)
    sequence, first_tile, first_token, first_key, passed = zero, zero, zero, zero, zero
    for first in range(0, count, _SEQUENCES):
        places, inside = span(first, count, _SEQUENCES)
        if q_lens is not None:
            queries = _lengths(q_lens + places, inside, tokens)
        else:
            ends = _lengths(query_start_loc + 1 + places, inside, tokens)
            queries = tl.maximum(ends - _lengths(query_start_loc + places, inside, tokens), 0)
        keys = _lengths(kv_lens + places, inside, size(t, T.k, 1))
        tiles = (queries + (TOKENS - 1)) // TOKENS
        before = tl.where(inside & (tl.cumsum(tiles, 0) <= (tile - passed).to(tl.int32)), 1, 0)
        sequence += tl.sum(before)
        first_tile += tl.sum(before * tiles)
        first_token += tl.sum(before * queries)
        first_key += tl.sum(before * keys)
        passed += tl.sum(tiles)
    return sequence, first_tile, clamp(first_token, 0, tokens), clamp(first_key, 0, size(t, T.k, 1))


@triton.jit
def find_queries(q_lens, query_start_loc, kv_lens, block_table, t, tile, TOKENS: tl.constexpr):
    """A tile's batch entry, its sequence and first query, and that sequence's first token, queries, first key, keys.

    Tokens that belong to no sequence come last, as one with no keys.
    """
    tokens, zero = size(t, T.q, 1), tl.cast(0, tl.int64)
    if kv_lens is None:
        down = tl.cdiv(tokens, TOKENS)
        batch, sequence, query = tile // down, tile // down, tile % down * TOKENS
        first_token, queries, first_key, keys = zero, tokens, zero, size(t, T.k, 1)
    else:
        batch, count = zero, size(t, T.kv_lens, 0)
        if q_lens is None and query_start_loc is None:
            sequence, query, first_token, queries, first_key = tile, zero, tile, zero + 1, zero
        else:
            sequence, first_tile, first_token, first_key = _search(q_lens, query_start_loc, kv_lens, t, tile, TOKENS)
            query, queries = (tile - first_tile) * TOKENS, tokens
            if sequence < count:
                if q_lens is not None:
                    queries = index(q_lens, t, T.q_lens, sequence)
                else:
                    end = index(query_start_loc, t, T.query_start_loc, sequence + 1)
                    queries = end - index(query_start_loc, t, T.query_start_loc, sequence)
            queries = clamp(queries, 0, tokens - first_token)
        keys = zero
        if sequence < count:
            keys = index(kv_lens, t, T.kv_lens, sequence)
        if block_table is not None:
            keys = clamp(keys, 0, size(t, T.k, 1) * size(t, T.block_table, 1))
        else:
            keys = clamp(keys, 0, size(t, T.k, 1) - first_key)
    return batch, sequence, query, first_token, queries, first_key, keys


@triton.jit
def step_of(position, t, block_table, KEYS: tl.constexpr, PAGE: tl.constexpr):
    """Keys are visited in steps of KEYS positions. Those span pages of PAGE keys, or else begin afresh in each page."""
    if block_table is None or PAGE:
        step = position // KEYS
    else:
        lines = tl.maximum(size(t, T.k, 1), 1)
        step = position // lines * tl.cdiv(lines, KEYS) + position % lines // KEYS
    return step


@triton.jit
def _between(begin, end, KEYS: tl.constexpr):
    lines, high = tl.arange(0, KEYS), clamp(end, 0, KEYS).to(tl.int32)
    return (lines >= clamp(begin, 0, high).to(tl.int32)) & (lines < high)


@triton.jit
def find_keys(block_table, t, step, batch, sequence, first_key, begin, end, KEYS: tl.constexpr, PAGE: tl.constexpr):
    """A step's first position, its keys' indices on the first two axes of k and v, and which of them are to be read."""
    step, keys = tl.cast(step, tl.int64), tl.arange(0, KEYS)
    if block_table is None:
        position, page = step * KEYS, batch
        rows, present = first_key + position + keys, _between(begin - position, end - position, KEYS)
    elif PAGE:
        position = step * KEYS
        wanted, rows = _between(begin - position, end - position, KEYS), (keys % PAGE).to(tl.int64)
        pages = fetch(at(block_table, t, T.block_table, 1, sequence, step * (KEYS // PAGE) + keys // PAGE), wanted)
        page, present = pages.to(tl.int64)[:, None], wanted & (pages >= 0) & (pages < size(t, T.k, 0))
    else:
        lines = size(t, T.k, 1)
        entry, line = step // tl.cdiv(lines, KEYS), step % tl.cdiv(lines, KEYS) * KEYS
        page = tl.load(at(block_table, t, T.block_table, 1, sequence, entry)).to(tl.int64)
        exists = (page >= 0) & (page < size(t, T.k, 0))
        position, room = entry * lines + line, (lines - line) * exists.to(tl.int64)
        rows, present = line + keys, _between(begin - position, tl.minimum(end - position, room), KEYS)
    return position, page, rows[:, None], present
