"""An int8 cache whose heads carry their own scales, as the two unit calls write and read it."""

import pytest
import torch

import atb_py as atb

from helpers import bits, ints, kernels, randn, refused

TABLE, SLOTS = ints([[0, 1, 2]]), torch.arange(40)


def attend(q, k, v, caches):
    caches = atb.reshape_and_cache(k, v, *caches, SLOTS)
    return atb.paged_attention(q, *caches, TABLE, ints([40]), query_start_loc=ints([0, 40]))


def empty_caches(width=36):
    return torch.full((2, 3, 16, 2, width), -1, dtype=torch.int8)


def test_each_value_is_within_half_a_step_whatever_its_head_s_size():
    k = randn(40, 2, 32) * torch.logspace(-20, 20, 80).view(40, 2, 1)
    heads = atb.reshape_and_cache(k, k, *empty_caches(), SLOTS)[0].flatten(0, 1)[:40]
    levels, scales = heads[..., :32], heads[..., 32:].contiguous().view(torch.float32)
    assert (levels.abs().amax(2) == 127).all()
    assert ((levels * scales - k).abs() <= 0.501 * scales).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("side", [1, 2], ids=["k", "v"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_what_is_not_finite_reaches_only_the_queries_that_see_it(dtype, side, poison):
    qkv = randn(3, 40, 2, 32, dtype=dtype)
    clean = attend(*qkv, empty_caches())
    qkv[side, 20, :, 5] = poison
    spoilt = attend(*qkv, empty_caches())
    assert bits(spoilt[:20]) == bits(clean[:20])
    assert spoilt[20:].isnan().all()


def test_the_rope_takes_over_the_write():
    def prologue(q, k, v, cos, sin, caches):
        return attend(*atb.rope(q, k, cos, sin), v, caches)

    assert kernels(atb.graph(prologue), *randn(3, 40, 2, 32), *randn(2, 40, 32), empty_caches()) == [
        "rope",
        "attention",
    ]


def test_a_cache_without_room_for_the_scales_is_refused():
    q, caches = randn(40, 2, 32), empty_caches(32)
    with refused("key_cache: expected .*36"):
        atb.reshape_and_cache(q, q, *caches, SLOTS)
    with refused("key_cache: expected .*36"):
        atb.paged_attention(q[:1], *caches, TABLE, ints([1]))
