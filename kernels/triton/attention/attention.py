"""out = softmax(q @ k^T * scale + mask) @ v, by the online softmax. Row r of a tile is token r / HEADS."""

import triton
import triton.language as tl
from atb_py.kernels.triton.attention.sequences import S, T, find_keys, find_queries, step_of
from atb_py.kernels.triton.common.functions import tanh
from atb_py.kernels.triton.common.kernel import Kernel, floats, whole_heads
from atb_py.kernels.triton.common.tiles import (
    at,
    blocks,
    clamp,
    fetch,
    finish_blocks,
    read,
    real,
    size,
    span,
    stride,
    write,
)
from atb_py.tiling.attention.attention import AttentionTiling
from atb_py.tiling.attention.scoring import MaskKind
from atb_py.tiling.base.struct import sets_only

_MAX_WIDTH = 256
_HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def _operand(pointers, inside, NARROW: tl.constexpr):
    return fetch(pointers, inside) if NARROW else read(pointers, inside)


@triton.jit
def _apply_mask(scores, mask, t, sequence, query, heads, in_heads, position, TOKENS: tl.constexpr, KIND: tl.constexpr):
    shared = stride(t, T.mask, 2) == 0  # one row serves any number of queries
    queries, in_queries = span(query, tl.where(shared, query + TOKENS, size(t, T.mask, 2)), TOKENS)
    keys, in_keys = span(position, size(t, T.mask, 3), scores.shape[1])
    places = at(mask, t, T.mask, 1, sequence, heads, queries[:, None, None]) + keys[None, None, :]
    values = read(places, in_queries[:, None, None] & in_heads & in_keys[None, None, :])
    values = tl.reshape(values, (scores.shape[0], scores.shape[1]))
    if KIND == "ZERO_HIDES":
        values = tl.where(values == 0, _HIDDEN, 0.0)
    elif KIND == "ONE_HIDES":
        values = tl.where(values == 0, 0.0, _HIDDEN)
    return scores + values


@triton.jit
def _parts(workspace, t, VALUE_COLUMNS: tl.constexpr):
    """The weighted values, the peaks and the totals, each as [batch, tokens, heads, splits]."""
    count = finish_blocks(t) * tl.load(t + T.splits)
    return workspace, workspace + count * VALUE_COLUMNS, workspace + count * (VALUE_COLUMNS + 1)


@triton.jit
def attention(
    q, k, v, mask, q_lens, query_start_loc, kv_lens, block_table, out, sinks, workspace, t,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, VALUE_COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr, NARROW: tl.constexpr, MASK_KIND: tl.constexpr, CAPPED: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = TOKENS * HEADS
    splits, kv_heads = tl.load(t + T.splits), size(t, T.k, 2)
    group = size(t, T.q, 2) // kv_heads
    across, scoring = tl.cdiv(group, HEADS), t + T.scoring
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        # Late tokens see the most keys, so they start first.
        run, split = (blocks(t) - 1 - block) // splits, block % splits
        kv_head, tile = run // across % kv_heads, run // across // kv_heads
        batch, sequence, query, first_token, queries, first_key, keys = find_queries(
            q_lens, query_start_loc, kv_lens, block_table, t, tile, TOKENS
        )
        tokens, in_tokens = span(first_token + query, first_token + queries, TOKENS)
        heads, in_heads = span(kv_head * group + run % across * HEADS, (kv_head + 1) * group, HEADS)
        tokens, heads, in_heads = tokens[:, None, None], heads[None, :, None], in_heads[None, :, None]
        in_rows = in_tokens[:, None, None] & in_heads
        columns, in_columns = span(0, size(t, T.q, 3, ALIGN), COLUMNS)
        value_columns, in_values = span(0, size(t, T.v, 3, ALIGN), VALUE_COLUMNS)
        queried = at(q, t, T.q, ALIGN, batch, tokens, heads) + columns[None, None, :]
        own = tl.reshape(_operand(queried, in_rows & in_columns[None, None, :], NARROW), (ROWS, COLUMNS))

        # The last query stands at the last key. Query i of the tile sees up to `diagonal + i`, and `reach` keys.
        causal, window = tl.load(scoring + S.causal), tl.load(scoring + S.window)
        after = tl.minimum(tl.load(scoring + S.window_after), queries)
        diagonal = tl.where(causal == 0, keys - 1, keys - queries + query + after)
        reach = tl.where(window == 0, keys + TOKENS, tl.minimum(window, keys + TOKENS)) + after
        begin = tl.maximum(diagonal + 1 - reach, 0)
        end = tl.where(query < queries, tl.minimum(diagonal + TOKENS, keys), 0)
        first_step = step_of(begin, t, block_table, KEYS)
        steps = tl.where(begin < end, step_of(tl.maximum(end - 1, 0), t, block_table, KEYS) + 1 - first_step, 0)
        lines = tl.arange(0, KEYS)
        ahead = lines[None, :] - (tl.arange(0, ROWS) // HEADS)[:, None]

        peak = tl.full((ROWS,), _HIDDEN, tl.float32)
        total = tl.zeros((ROWS,), tl.float32)
        weighted = tl.zeros((ROWS, VALUE_COLUMNS), tl.float32)
        for step in range(first_step + steps * split // splits, first_step + steps * (split + 1) // splits):
            position, page, line, room = find_keys(block_table, t, step, batch, sequence, first_key, KEYS)
            high = clamp(tl.minimum(end - position, room), 0, KEYS).to(tl.int32)
            present = (lines >= clamp(begin - position, 0, high).to(tl.int32)) & (lines < high)
            rows = (line + lines)[:, None]
            places = at(k, t, T.k, ALIGN, page, rows, kv_head) + columns[None, :]
            theirs = _operand(places, present[:, None] & in_columns[None, :], NARROW)
            scores = tl.dot(own, tl.trans(theirs), input_precision="ieee") * real(scoring, S.scale)
            if CAPPED:
                scores = real(scoring, S.soft_cap) * tanh(scores / real(scoring, S.soft_cap))
            if mask is not None:
                scores = _apply_mask(scores, mask, t, sequence, query, heads, in_heads, position, TOKENS, MASK_KIND)
            latest = (diagonal - position).to(tl.int32)
            seen = present[None, :] & (ahead <= latest) & (ahead > latest - reach.to(tl.int32))
            scores = tl.where(seen, scores, _HIDDEN)

            new_peak = tl.maximum(peak, tl.max(scores, 1))
            origin = tl.where(new_peak == _HIDDEN, 0.0, new_peak)
            places = at(v, t, T.v, ALIGN, page, rows, kv_head) + value_columns[None, :]
            values = _operand(places, present[:, None] & in_values[None, :], NARROW)
            # The total is that of the rounded weights, so that their rounding mostly cancels.
            weights, fading = tl.exp(scores - origin[:, None]).to(values.dtype), tl.exp(peak - origin)
            total = total * fading + tl.sum(weights.to(tl.float32), 1)
            weighted = weighted * fading[:, None] + tl.dot(weights, values, input_precision="ieee")
            peak = new_peak

        value_columns, in_values = value_columns[None, None, :], in_values[None, None, :]
        if splits == 1:
            divisor = total
            if sinks is not None:
                own_sinks = tl.broadcast_to(read(at(sinks, t, T.sinks, 1, heads), in_heads), (TOKENS, HEADS, 1))
                divisor += tl.exp(tl.reshape(own_sinks, (ROWS,)) - peak)
            result = tl.where(total[:, None] == 0, 0.0, weighted / divisor[:, None])
            places_out = at(out, t, T.out, ALIGN, batch, tokens, heads) + value_columns
            write(places_out, tl.reshape(result, (TOKENS, HEADS, VALUE_COLUMNS)), in_rows & in_values)
        else:
            all_weighted, peaks, totals = _parts(workspace, t, VALUE_COLUMNS)
            part = ((batch * size(t, T.q, 1) + tokens) * size(t, T.q, 2) + heads) * splits + split
            places_part = all_weighted + part * VALUE_COLUMNS + value_columns
            tl.store(places_part, tl.reshape(weighted, (TOKENS, HEADS, VALUE_COLUMNS)), in_rows & in_values)
            tl.store(peaks + part, tl.reshape(peak, (TOKENS, HEADS, 1)), in_rows)
            tl.store(totals + part, tl.reshape(total, (TOKENS, HEADS, 1)), in_rows)


@triton.jit
def merge_splits(out, sinks, workspace, t, SPLITS: tl.constexpr, VALUE_COLUMNS: tl.constexpr, ALIGN: tl.constexpr):
    splits, tokens, heads = tl.load(t + T.splits), size(t, T.q, 1), size(t, T.q, 2)
    all_weighted, peaks, totals = _parts(workspace, t, VALUE_COLUMNS)
    for row in range(tl.program_id(0), finish_blocks(t), tl.num_programs(0)):
        parts, in_parts = span(row * splits, (row + 1) * splits, SPLITS)
        columns, in_columns = span(0, size(t, T.v, 3, ALIGN), VALUE_COLUMNS)
        own_peaks = tl.where(in_parts, read(peaks + parts, in_parts), _HIDDEN)
        peak = tl.max(own_peaks)
        fading = tl.exp(own_peaks - tl.where(peak == _HIDDEN, 0.0, peak))
        total = tl.sum(read(totals + parts, in_parts) * fading)
        places = all_weighted + parts[:, None] * VALUE_COLUMNS + columns[None, :]
        weighted = tl.sum(read(places, in_parts[:, None] & in_columns[None, :]) * fading[:, None], 0)
        place = at(out, t, T.out, ALIGN, row // heads // tokens, row // heads % tokens, row % heads)
        divisor = total
        if sinks is not None:
            divisor += tl.exp(tl.load(at(sinks, t, T.sinks, 1, row % heads)).to(tl.float32) - peak)
        write(place + columns, tl.where(total == 0, 0.0, weighted / divisor), in_columns)


def _accepts(tiling: AttentionTiling) -> bool:
    known_mask = tiling.scoring.mask_kind in (MaskKind.ADDED, MaskKind.ZERO_HIDES, MaskKind.ONE_HIDES)
    known = known_mask and sets_only(tiling.scoring, vars(S))
    # Ascend pads each value of a strided vector, and that spreads to every tile of the same length.
    vectors = filter(None, (tiling.q_lens, tiling.query_start_loc, tiling.kv_lens, tiling.sinks))
    if not all(spec.strides[0] == 1 or spec.numel < 2 for spec in vectors):
        return False
    return known and floats(tiling.out) and whole_heads(tiling.q, tiling.k, tiling.v, limit=_MAX_WIDTH)


KERNEL = Kernel(T, attention, _accepts, finish=merge_splits, cube=True)
