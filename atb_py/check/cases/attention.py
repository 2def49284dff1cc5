"""Rope, ReshapeAndCache and the three layouts of attention."""

from collections.abc import Callable, Iterator
from math import inf, nan
from typing import Any

import torch

import atb_py as atb
from atb_py.check.case import Case, Tensors, group
from atb_py.ops.attention.scaled_heads import with_scales


@group()
def rope(t: Tensors) -> Iterator[Case]:
    for coeff, width in ((2, 64), (4, 72), (80, 80), (2, 2)):
        tensors = (t(7, 3 * width), t(7, width), t(7, width), t(7, width), t.ints([7]))
        yield Case(f"{coeff} chunks of {width}", atb.RopeParam(coeff), *tensors)
    yield Case("by position", atb.RopeParam(2, 1), t(7, 16), t(7, 8), t(5, 8), t(5, 8), t.ints([2, 0, 5]))
    tables = [t(50, 24, dtype=torch.float32) for _ in "cs"]
    yield Case("shared narrow tables", atb.rope, t(3, 50, 4, 96), t(3, 50, 2, 96), *tables)
    yield Case("q alone", atb.rope, t(50, 4, 30), None, *tables, interleave=True)
    yield Case("no tokens", atb.rope, t(0, 4, 8), t(0, 2, 8), t(0, 8), t(0, 8))


@group()
def reshape_and_cache(t: Tensors) -> Iterator[Case]:
    for dtype in (t.dtype, torch.float32):
        new, caches = (t(5, 3, 20, dtype=dtype), t(5, 3, 7, dtype=dtype)), (t(4, 6, 3, 20), t(4, 6, 3, 7))
        yield Case(f"from {dtype}", atb.reshape_and_cache, *new, *caches, t.ints([23, -1, 0, 7, -1]), exact=True)
    for width in (1, 7, 64, 90):
        key, caches = t(5, 3, width), (t.int8s(4, 6, 3, width + 4), t.int8s(4, 6, 3, 24))
        key[0, 1] = 0
        slots = t.ints([23, -1, 0, 7, -1])
        yield Case(f"into int8, {width}", atb.reshape_and_cache, key, t(5, 3, 20), *caches, slots, exact=True)
    slots = t.ints(torch.randperm(320, generator=t.random)[:300], torch.int64)
    yield Case("latents", atb.reshape_and_cache, t(5, 1, 40), None, t(4, 6, 1, 40), None, t.ints(range(5)), exact=True)
    yield Case("keys alone", atb.ReshapeAndCacheParam(0, 1), t(300, 2, 72), t(20, 16, 2, 72), slots, exact=True)


def _with_sinks(call: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda sinks, *tensors, **scoring: call(*tensors, sinks=sinks, **scoring)


@group()
def attention(t: Tensors) -> Iterator[Case]:
    def qkv(queries: int, keys: int, width: int = 16, heads: int = 4, kv_heads: int = 2) -> list[torch.Tensor]:
        return [t(2, heads, queries, width), t(2, kv_heads, keys, width), t(2, kv_heads, keys, width)]

    for width, heads, kv_heads in ((1, 1, 1), (7, 7, 1), (64, 9, 3), (72, 2, 2), (80, 4, 1), (96, 2, 1)):
        yield Case(f"{heads}/{kv_heads} heads of {width}", atb.attention, *qkv(9, 35, width, heads, kv_heads))
    for queries, keys, window in ((150, 150, None), (3, 300, None), (1, 700, 300), (140, 270, 33), (9, 4, None)):
        yield Case(
            f"causal {queries} x {keys}, window {window}",
            atb.attention,
            *qkv(queries, keys),
            causal=True,
            window=window,
        )
    for queries, keys, window, after in ((150, 150, 17, 16), (9, 300, None, 3), (9, 4, 2, 6), (40, 40, 1, 2**61)):
        label = f"{queries} x {keys}, window {window} and {after}"
        yield Case(label, atb.attention, *qkv(queries, keys), window=window, window_after=after)
    flags = t.below(2, 2, 1, 9, 140, dtype=torch.bool)
    flags[0, 0, 3], flags[1, 0, 2, :130] = False, False
    yield Case("boolean mask", atb.attention, *qkv(9, 140), flags)
    added = t(4, 9, 140)
    added[1, 2] = -inf
    yield Case("added mask", atb.attention, *qkv(9, 140), added, scale=0.5, causal=True)
    yield Case("soft cap, sinks and a mask", _with_sinks(atb.attention), t(4), *qkv(9, 140), flags, soft_cap=1.5)
    yield Case("mask of queries", atb.attention, *qkv(3, 5), t.ints([[1], [0], [1]], torch.bool))
    yield Case("narrow values", atb.attention, *qkv(5, 6)[:2], t(2, 2, 6, 5))
    yield Case("no keys", atb.attention, *qkv(3, 0))
    yield Case("no queries", atb.attention, *qkv(0, 3))


@group()
def self_attention(t: Tensors) -> Iterator[Case]:
    def param(**fields: Any) -> atb.SelfAttentionParam:
        return atb.SelfAttentionParam(head_num=4, kv_head_num=2, qk_scale=0.2, calc_type="pa_encoder", **fields)

    qkv, lengths = (t(160, 4, 24), t(160, 2, 24), t(160, 2, 24)), t.ints([5, 0, 140, 1, 11])
    yield Case("causal", atb.self_attention, *qkv, lengths, causal=True)
    scoring: dict[str, Any] = {"window": 5, "window_after": 7, "soft_cap": 2.0}
    yield Case("whole scoring", _with_sinks(atb.self_attention), t(4), *qkv, lengths, **scoring)
    yield Case("window", param(window=9), *qkv, lengths)
    yield Case("flat heads", param(), t(12, 96), t(20, 48), t(20, 48), t.ints([[4, 3, 5], [9, 0, 11]]))
    hidden = torch.ones(140, 140).triu(1)
    mask = t.floats(hidden if t.dtype == torch.bfloat16 else hidden * -10000)
    yield Case("mask", param(mask_type="mask_type_norm"), *qkv, mask, lengths)


def paged_cache(t: Tensors, lengths: list[int], block: int, heads: int, width: int) -> list[torch.Tensor]:
    """K, V and a shuffled block table. Every slot and entry that no sequence uses is poison."""
    counts = [-(-length // block) for length in lengths]
    ids = iter(torch.randperm(sum(counts) + 1, generator=t.random).tolist())
    table = [[next(ids) for _ in range(count)] + [-7] * (max(counts) - count) for count in counts]
    caches = torch.full((2, sum(counts) + 1, block, heads, width), nan)
    for blocks, length in zip(table, lengths, strict=True):
        positions = torch.arange(length)
        values = torch.randn(2, length, heads, width, generator=t.random)
        caches[:, torch.tensor(blocks)[positions // block], positions % block] = values
    return [t.floats(caches[0]), t.floats(caches[1]), t.ints(table), t.ints(lengths)]


@group()
def paged_attention(t: Tensors) -> Iterator[Case]:
    def mixed(*tensors: torch.Tensor, window: int | None = None) -> torch.Tensor:
        *rest, starts = tensors
        return atb.paged_attention(*rest, query_start_loc=starts, window=window)

    for block, width, window in ((16, 64, None), (5, 72, None), (128, 32, 100), (1, 10, 3)):
        cache, starts = paged_cache(t, [300, 0, 17, 140, 1], block, 2, width), t.ints([0, 1, 1, 18, 58, 59])
        yield Case(f"mixed, blocks of {block}, window {window}", mixed, t(61, 6, width), *cache, starts, window=window)
        yield Case(f"decode, blocks of {block}", atb.paged_attention, t(5, 6, width), *cache, window=window)
    for block, width, window in ((32, 64, None), (5, 7, 100), (16, 150, None)):
        *floats, table, lengths = paged_cache(t, [300, 0, 17, 140, 1], block, 2, width)
        cache = [*(t.place(with_scales(x.cpu())) for x in floats), table, lengths]
        yield Case(f"int8, mixed, heads of {width}", mixed, t(61, 6, width), *cache, starts, window=window)
        yield Case(f"int8, decode, heads of {width}", atb.paged_attention, t(5, 6, width), *cache, window=window)
    long = paged_cache(t, [1100], 32, 1, 64)
    yield Case("one long decode", atb.paged_attention, t(1, 4, 64, dtype=torch.float32), *long)
    sunk, sinks = _with_sinks(atb.paged_attention), t(4, dtype=torch.float32) + 5
    yield Case("sinks and soft cap, long decode", sunk, sinks, t(1, 4, 64), *long, soft_cap=3.0)
    cache = paged_cache(t, [20, 9], 8, 2, 16)
    yield Case("Param, mask", atb.PagedAttentionParam(4, 0.25, 2, "mask_type_norm"), t(2, 4, 16), *cache, t(2, 1, 24))
    several = atb.PagedAttentionParam(4, 0.25, 2, calc_type="calc_type_spec", causal=True)
    yield Case("Param, several queries", several, t(7, 4, 16), *cache, t.ints([3, 4]))


@group()
def paged_latents(t: Tensors) -> Iterator[Case]:
    def mixed(*tensors: torch.Tensor, **others: Any) -> torch.Tensor:
        return atb.latent_attention(*tensors[:-1], query_start_loc=tensors[-1], **others)

    for width, value_width, length, window in ((576, 512, 530, None), (40, 32, 70, 20)):
        cache, _, *pages = paged_cache(t, [length, 0, 17], 16, 1, width)
        shape: dict[str, Any] = {"value_width": value_width, "scale": 0.1, "window": window}
        q, starts = t(12, 5, width), t.ints([0, 1, 1, 12])
        yield Case(f"mixed, {width} wide", mixed, q, cache, *pages, starts, **shape)
        yield Case(f"decode, {width} wide", atb.latent_attention, q[:3], cache, *pages, **shape)
