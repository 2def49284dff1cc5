"""out = softmax(q @ k^T * scale + mask) @ v, by the online softmax. Row r of a tile is token r / HEADS."""

import triton
import triton.language as tl
from atb_py.kernels.triton.attention.scoring import HIDDEN, S, by_row, scaled, sight, with_alibi, with_mask
from atb_py.kernels.triton.attention.sequences import T, find_keys, find_queries, step_of
from atb_py.kernels.triton.common.kernel import Kernel, floats, whole_heads
from atb_py.kernels.triton.common.tiles import (
    at,
    blocks,
    fetch,
    finish_blocks,
    read,
    size,
    span,
    turns,
    write,
)
from atb_py.tiling.attention.attention import AttentionTiling
from atb_py.tiling.attention.scoring import MaskKind
from atb_py.tiling.base.struct import sets_only

_MAX_WIDTH, _MAX_LATENT = 256, 512


@triton.jit
def _operand(pointers, inside, NARROW: tl.constexpr):
    return fetch(pointers, inside) if NARROW else read(pointers, inside)


@triton.jit
def _rest(x, rope, t, X: tl.constexpr, ROPE: tl.constexpr, i, j, k, COLUMNS: tl.constexpr, ALIGN: tl.constexpr):
    """Where the second part of some heads begins, and its width. It is a tensor of its own, or follows the first."""
    if rope is not None:
        first, width = at(rope, t, ROPE, ALIGN, i, j, k), size(t, ROPE, 3, ALIGN)
    else:
        first, width = at(x, t, X, ALIGN, i, j, k) + COLUMNS, size(t, X, 3, ALIGN) - COLUMNS
    return first, width


@triton.jit
def _parts(workspace, t, VALUE_COLUMNS: tl.constexpr):
    """The weighted values, the peaks and the totals, each as [batch, tokens, heads, splits]."""
    count = finish_blocks(t) * tl.load(t + T.splits)
    return workspace, workspace + count * VALUE_COLUMNS, workspace + count * (VALUE_COLUMNS + 1)


@triton.jit
def attention(
    q, k, v, mask, q_lens, query_start_loc, kv_lens, block_table, out, sinks, q_rope, k_rope, slopes, workspace, t,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, PAGE: tl.constexpr, COLUMNS: tl.constexpr,
    REST: tl.constexpr, VALUE_COLUMNS: tl.constexpr, ALIGN: tl.constexpr, NARROW: tl.constexpr, SHARED: tl.constexpr,
    MASK_KIND: tl.constexpr, CAPPED: tl.constexpr, CLAMPED: tl.constexpr, SQRT_DISTANCE: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = TOKENS * HEADS
    splits, kv_heads = tl.load(t + T.splits), size(t, T.k, 2)
    group = size(t, T.q, 2) // kv_heads
    across = tl.cdiv(group, HEADS)
    for turn in range(turns(t)):
        block = tl.program_id(0) + tl.cast(turn, tl.int64) * tl.num_programs(0)
        # Late tokens see the most keys, so they start first.
        run, split = (blocks(t) - 1 - block) // splits, block % splits
        kv_head, tile = run // across % kv_heads, run // across // kv_heads
        batch, sequence, query, first_token, queries, first_key, keys = find_queries(
            q_lens, query_start_loc, kv_lens, block_table, t, tile, TOKENS
        )
        tokens, in_tokens = span(first_token + query, first_token + queries, TOKENS)
        first_head, end_head = kv_head * group + run % across * HEADS, (kv_head + 1) * group
        heads, in_heads = span(first_head, end_head, HEADS)
        tokens, heads, in_heads = tokens[:, None, None], heads[None, :, None], in_heads[None, :, None]
        in_rows = in_tokens[:, None, None] & in_heads
        columns, in_columns = span(0, size(t, T.q, 3, ALIGN), COLUMNS)
        value_columns, in_values = span(0, size(t, T.v, 3, ALIGN), VALUE_COLUMNS)
        queried = at(q, t, T.q, ALIGN, batch, tokens, heads) + columns[None, None, :]
        own = tl.reshape(_operand(queried, in_rows & in_columns[None, None, :], NARROW), (ROWS, COLUMNS))
        if REST:
            queried_rest, rest_width = _rest(q, q_rope, t, T.q, T.q_rope, batch, tokens, heads, COLUMNS, ALIGN)
            rest, in_rest = span(0, rest_width, REST)
            own_rest = _operand(queried_rest + rest[None, None, :], in_rows & in_rest[None, None, :], NARROW)
            own_rest = tl.reshape(own_rest, (ROWS, REST))

        diagonal, reach = sight(t, query, queries, keys, TOKENS)
        begin = tl.maximum(diagonal + 1 - reach, 0)
        end = tl.where(query < queries, tl.minimum(diagonal + TOKENS, keys), 0)
        first_step = step_of(begin, t, block_table, KEYS, PAGE)
        steps = tl.where(begin < end, step_of(tl.maximum(end - 1, 0), t, block_table, KEYS, PAGE) + 1 - first_step, 0)
        lines, row_tokens = tl.arange(0, KEYS)[None, :], (tl.arange(0, ROWS) // HEADS)[:, None]

        peak = tl.full((ROWS,), HIDDEN, tl.float32)
        total = tl.zeros((ROWS,), tl.float32)
        weighted = tl.zeros((ROWS, VALUE_COLUMNS), tl.float32)
        for step in range(first_step + steps * split // splits, first_step + steps * (split + 1) // splits):
            position, page, rows, present = find_keys(
                block_table, t, step, batch, sequence, first_key, begin, end, KEYS, PAGE
            )
            places = at(k, t, T.k, ALIGN, page, rows, kv_head) + columns[None, :]
            theirs = _operand(places, present[:, None] & in_columns[None, :], NARROW)
            products = tl.dot(own, tl.trans(theirs), input_precision="ieee")
            if REST:
                places_rest, _ = _rest(k, k_rope, t, T.k, T.k_rope, page, rows, kv_head, COLUMNS, ALIGN)
                their_rest = _operand(places_rest + rest[None, :], present[:, None] & in_rest[None, :], NARROW)
                products += tl.dot(own_rest, tl.trans(their_rest), input_precision="ieee")
            scores, latest = scaled(products, t, CAPPED, CLAMPED), (diagonal - position).to(tl.int32) + row_tokens
            if slopes is not None:
                own_slopes = by_row(slopes, first_head, end_head, TOKENS, HEADS)
                scores = with_alibi(scores, own_slopes, latest - lines, SQRT_DISTANCE)
            if mask is not None:
                scores = with_mask(scores, mask, t, sequence, query, heads, in_heads, position, TOKENS, MASK_KIND)
            seen = present[None, :] & (lines <= latest) & (lines > latest - reach.to(tl.int32))
            scores = tl.where(seen, scores, HIDDEN)

            new_peak = tl.maximum(peak, tl.max(scores, 1))
            origin = tl.where(new_peak == HIDDEN, 0.0, new_peak)
            if SHARED:
                values = theirs
            else:
                places = at(v, t, T.v, ALIGN, page, rows, kv_head) + value_columns[None, :]
                values = _operand(places, present[:, None] & in_values[None, :], NARROW)
            # The total is that of the rounded weights, so that their rounding mostly cancels.
            weights, fading = tl.exp(scores - origin[:, None]).to(values.dtype), tl.exp(peak - origin)
            total = total * fading + tl.sum(weights.to(tl.float32), 1)
            weighted = weighted * fading[:, None] + tl.dot(weights, values, input_precision="ieee")
            peak = new_peak

        value_columns, in_values = value_columns[None, None, :], in_values[None, None, :]
        divisor = total
        if sinks is not None:
            divisor += tl.exp(by_row(sinks, first_head, end_head, TOKENS, HEADS) - peak)
        if splits == 1:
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
        own_peaks = tl.where(in_parts, read(peaks + parts, in_parts), HIDDEN)
        peak = tl.max(own_peaks)
        fading = tl.exp(own_peaks - tl.where(peak == HIDDEN, 0.0, peak))
        total = tl.sum(read(totals + parts, in_parts) * fading)
        places = all_weighted + parts[:, None] * VALUE_COLUMNS + columns[None, :]
        weighted = tl.sum(read(places, in_parts[:, None] & in_columns[None, :]) * fading[:, None], 0)
        place = at(out, t, T.out, ALIGN, row // heads // tokens, row // heads % tokens, row % heads)
        divisor = total
        if sinks is not None:
            divisor += tl.exp(tl.load(sinks + row % heads).to(tl.float32) - peak)
        write(place + columns, tl.where(total == 0, 0.0, weighted / divisor), in_columns)


def _accepts(tiling: AttentionTiling) -> bool:
    known_mask = tiling.scoring.mask_kind in (MaskKind.ADDED, MaskKind.ZERO_HIDES, MaskKind.ONE_HIDES)
    known = known_mask and sets_only(tiling.scoring, vars(S))
    # Ascend pads each value of a strided vector, and that spreads to every tile of the same length.
    vectors = filter(None, (tiling.q_lens, tiling.query_start_loc, tiling.kv_lens, tiling.sinks, tiling.slopes))
    if not all(spec.strides[0] == 1 or spec.numel < 2 for spec in vectors):
        return False
    return known and floats(tiling.out) and _fits_a_tile(tiling)


def _fits_a_tile(tiling: AttentionTiling) -> bool:
    heads = [spec for spec in (tiling.q, tiling.k, tiling.v, tiling.q_rope, tiling.k_rope) if spec]
    if any(spec.rank != 4 for spec in heads) or not whole_heads(tiling.q_rope, tiling.k_rope, limit=_MAX_WIDTH // 4):
        return False
    if whole_heads(*heads, limit=_MAX_WIDTH):
        return True
    # Of a latent, one tile of 16-bit values serves as both the keys and the values.
    fits = tiling.head_parts.columns <= _MAX_LATENT and tiling.head_parts.rest <= _MAX_WIDTH // 4
    return floats(*heads) and tiling.is_narrow and tiling.shares_tiles and fits


KERNEL = Kernel(T, attention, _accepts, finish=merge_splits, cube=True)
