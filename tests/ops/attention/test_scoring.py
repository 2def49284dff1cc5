"""Soft caps, sinks and windows in every layout, and latent attention, against their formulas in float64."""

import math

import pytest
import torch

import atb_py as atb

from attending import HEADS, KV_HEADS, SCALE, WIDTH, every_dtype, paged, rows
from helpers import assert_close, ints, randn, refused

SINKS = torch.tensor([-math.inf, -3.0, 0.0, 2.0, 6.0, 200.0])
SCORINGS = {
    "soft cap": {"causal": True, "soft_cap": 1.5},
    "huge soft cap": {"causal": False, "soft_cap": 1e20},
    "sinks": {"causal": True, "sinks": SINKS},
    "both sides": {"causal": False, "window": 20, "window_after": 7},
    "later keys": {"causal": False, "window_after": 3},
    "all": {"causal": False, "window": 130, "window_after": 1, "soft_cap": 2.0, "sinks": SINKS.bfloat16()},
}


def truth(q, k, v, causal, window=None, window_after=None, soft_cap=None, sinks=None):
    """Of one sequence, as [tokens, heads, width]."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * SCALE
    scores = soft_cap * torch.tanh(scores / soft_cap) if soft_cap else scores
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    scores[:, (ahead > (0 if causal else window_after or len(k))) | (ahead <= -(window or len(k)))] = -math.inf
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(q), 1)], 2)
    return torch.einsum("hij,jhd->ihd", scores.softmax(2)[..., : len(k)], v)


@every_dtype
@pytest.mark.parametrize("scoring", SCORINGS.values(), ids=SCORINGS)
def test_every_layout(scoring, dtype):
    counts, lengths = [37, 1, 150], [300, 700, 150]
    q, ks, vs = randn(sum(counts), HEADS, WIDTH, dtype=dtype), rows(lengths, dtype), rows(lengths, dtype)
    expected = torch.cat([truth(*one, **scoring) for one in zip(q.split(counts), ks, vs, strict=True)])
    scoring = scoring | {"scale": SCALE}
    assert_close(atb.paged_attention(q, *paged(ks, vs), query_start_loc=ints([0, 37, 38, 188]), **scoring), expected)
    assert_close(atb.self_attention(q, torch.cat(ks), torch.cat(vs), ints([counts, lengths]), **scoring), expected)
    dense = atb.attention(*(x.transpose(0, 1)[None] for x in (q[:37], ks[0], vs[0])), **scoring)
    assert_close(dense[0].transpose(0, 1), expected[:37])


def test_a_step_has_the_bits_of_the_prefill():
    q, ks, vs = randn(700, HEADS, WIDTH), rows([700], torch.bfloat16), rows([700], torch.bfloat16)
    scoring, (*cache, lengths) = {"window": 600, "soft_cap": 2.0, "sinks": SINKS}, paged(ks, vs)
    whole = atb.paged_attention(q, *cache, lengths, query_start_loc=ints([0, 700]), **scoring)
    for n in (1, 129, 601, 700):
        assert torch.equal(atb.paged_attention(q[n - 1 : n], *cache, ints([n]), **scoring), whole[n - 1 : n])


@pytest.mark.parametrize("count", [1, 40])
def test_blocks_before_the_window_may_be_freed(count):
    q, ks, vs = randn(count, HEADS, WIDTH), rows([1000], torch.float32), rows([1000], torch.float32)
    keys, values, table, lengths = paged(ks, vs)
    table = table.clone()
    table[0, : (1000 - count + 1 - 297) // 16] = 2**30
    out = atb.paged_attention(
        q, keys, values, table, lengths, query_start_loc=ints([0, count]), scale=SCALE, window=297
    )
    assert_close(out, truth(q, *ks, *vs, True, 297))


@every_dtype
@pytest.mark.parametrize("window", [None, 100])
def test_latent_attention(dtype, window):
    @atb.graph
    def step(q, latents, cache, slots):
        [cache] = atb.reshape_and_cache(latents, None, cache, None, slots)
        places = (torch.arange(20, dtype=torch.int32).view(1, 20), ints([600]))
        starts = ints([0, len(q)])
        return atb.latent_attention(
            q, cache, *places, value_width=512, scale=SCALE, query_start_loc=starts, window=window
        )

    q, latents = randn(9, 16, 576, dtype=dtype) / 4, randn(600, 1, 576, dtype=dtype)
    cache = torch.full((20, 32, 1, 576), math.nan, dtype=dtype)
    out = step(q, latents, cache, torch.arange(600))
    assert_close(out, truth(q, latents, latents[..., :512], True, window))
    assert torch.equal(step(q[8:], latents[599:], cache, ints([599])), out[8:])


@pytest.mark.parametrize(
    ("scoring", "message"),
    [
        ({"soft_cap": 0.0}, "soft_cap: expected a number from"),
        ({"soft_cap": math.nan}, "soft_cap: expected a number from"),
        ({"soft_cap": "high"}, "soft_cap: .*number"),
        ({"window": 0}, "window: expected a positive size"),
        ({"window_after": -1}, "window_after: expected a count"),
        ({"window_after": 2, "causal": True}, "window_after: .*unless causal is False"),
        ({"sinks": torch.zeros(KV_HEADS)}, "sinks: expected"),
        ({"sinks": ints([0] * HEADS)}, "sinks: expected"),
    ],
)
def test_refusals(scoring, message):
    with refused(f"Attention.*{message}"):
        atb.attention(randn(1, HEADS, 3, 8), randn(1, KV_HEADS, 3, 8), randn(1, KV_HEADS, 3, 8), **scoring)


def test_values_lie_within_the_latent():
    with refused("LatentAttention.*value_width: expected from 1 to the latent's 8, got 9"):
        atb.latent_attention(randn(1, 2, 8), randn(1, 4, 1, 8), ints([[0]]), ints([3]), value_width=9, scale=1.0)


@every_dtype
@pytest.mark.parametrize(
    ("heads", "width", "value_width", "page"), [(1, 32, 96, 5), (2, 256, 256, 32), (7, 160, 64, 16)]
)
def test_few_rows_have_the_bits_of_many(heads, width, value_width, page, dtype):
    """A few rows stream the cache through products of their own."""
    q, k, v = randn(300, heads, width), randn(300, 1, width, dtype=dtype), randn(300, 1, value_width, dtype=dtype)
    *cache, _ = paged([k], [v], page)

    def step(first, end):
        starts = ints([0, end - first])
        return atb.paged_attention(q[first:end], *cache, ints([end]), query_start_loc=starts, scale=SCALE, window=171)

    whole = step(0, 300)
    assert_close(whole, truth(q, k, v, True, 171))
    for first, end in [(0, 1), (30, 33), (127, 129), (200, 201), (297, 300)]:
        assert torch.equal(step(first, end), whole[first:end])
