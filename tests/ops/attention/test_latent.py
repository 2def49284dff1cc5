"""DeepSeek's attention and its caches, against float64 formulas."""

import runpy
from pathlib import Path

import pytest
import torch

import atb_py as atb

from attending import atb_mask, hiding, paged
from helpers import assert_close, bits, forward, int8s, ints, kernels, randn, refused, threads

SCALE = 0.07


def attend(q, k, v, bias=0.0):
    """q [n, H, D] over k and v [m, H or 1, any]. Gives the result and its lse [n, H]."""
    k, v = (x.double().expand(-1, q.shape[1], -1) for x in (k, v))
    scores = torch.einsum("nhd,mhd->hnm", q.double(), k) * SCALE + bias
    return torch.einsum("hnm,mhd->nhd", scores.softmax(2), v), scores.logsumexp(2).T


def above(queries, keys, diagonal):
    return torch.ones(queries, keys).triu(diagonal + 1) > 0


def to_nz(cache):
    return cache.flatten(2).unflatten(2, (-1, 32 if cache.dtype == torch.int8 else 16)).transpose(1, 2).contiguous()


def latent(heads, cache_mode="KROPE_CTKV", **fields):
    return atb.Operation(atb.MultiLatentAttentionParam(heads, SCALE, 1, cache_mode=cache_mode, **fields))


def decode_inputs(heads, tokens, lengths, dtype):
    q, keys = randn(tokens, heads, 576, dtype=dtype), [randn(n, 1, 576, dtype=dtype) for n in lengths]
    return q, keys, [*q.split(512, 2), *paged([k[..., :512] for k in keys], [k[..., 512:] for k in keys], 128)]


@pytest.mark.parametrize(("heads", "dtype"), [(128, torch.bfloat16), (8, torch.float16), (3, torch.float32)])
def test_decode_is_one_launch_whose_bits_do_not_depend_on_the_batch(heads, dtype):
    q, keys, inputs = decode_inputs(heads, 3, [700, 0, 5], dtype)
    truths = [
        torch.cat(parts) for parts in zip(*(attend(q[[s]], k, k[..., :512]) for s, k in enumerate(keys)), strict=True)
    ]
    operation = latent(heads, calc_type="CALC_TYPE_RING")
    out, lse = operation.forward(inputs)
    assert_close([out, lse], [truths[0], truths[1][..., None]])
    assert (lse.dtype, kernels(operation, *inputs)) == (dtype, ["attention"])
    with threads(5):
        assert bits(operation.forward([x if x.dim() == 4 else x[:1] for x in inputs])) == bits([out[:1], lse[:1]])
    inputs[2:4] = map(to_nz, inputs[2:4])
    assert_close(latent(heads, "NZCACHE").forward(inputs), truths[0])
    assert kernels(latent(heads, "NZCACHE"), *inputs) == ["attention"]


@pytest.mark.parametrize("window", [None, 45])
def test_a_latent_has_the_same_bits_in_prefill_and_decode(window):
    q, keys = randn(40, 3, 320, dtype=torch.bfloat16), [randn(530, 1, 320, dtype=torch.bfloat16)]
    cache, _, table, _ = paged(keys, keys, 24)

    def step(first, end):
        places = {"query_start_loc": ints([0, end - first]), "window": window, "scale": SCALE}
        return atb.paged_attention(q[first:end], cache, cache[..., :288], table, ints([490 + end]), **places)

    hidden = above(40, 530, 490) | ~above(40, 530, 490 - (window or 530))
    assert_close(step(0, 40), attend(q, keys[0], keys[0][..., :288], hiding(hidden))[0])
    assert bits(torch.cat([step(t, t + 1) for t in range(40)])) == bits(step(0, 40))


def test_bf16_weights_keep_their_precision_and_an_infinite_value():
    q, k, v = (randn(1, 4, length, 288, dtype=torch.bfloat16) for length in (40, 3, 3))
    v = 64 * v  # large values that cancel would show a weight that was rounded to bf16
    v[0, 0, 1, 5] = torch.inf
    assert_close(atb.attention(q, k, v, scale=SCALE), (q.double() @ k.double().mT * SCALE).softmax(3) @ v.double())


@pytest.mark.parametrize("mask_type", ["UNDEFINED", "MASK_TYPE_SPEC", "MASK_TYPE_MASK_FREE"])
def test_several_queries_and_a_sequence_that_ignores_the_mask(mask_type):
    q, keys, inputs = decode_inputs(4, 5, [130, 6], torch.bfloat16)
    mask = randn(5, 130, dtype=torch.bfloat16)
    bias = {"UNDEFINED": 0.0, "MASK_TYPE_SPEC": mask[:3].double()}.get(mask_type, hiding(above(3, 130, 127)))
    truth = torch.cat(
        [attend(q[:3], keys[0], keys[0][..., :512], bias)[0], attend(q[3:], keys[1], keys[1][..., :512])[0]]
    )
    operation = latent(4, mask_type=mask_type, calc_type="CALC_TYPE_SPEC_AND_RING", mask_use_status_type=1)
    assert_close(
        operation.forward([*inputs, *[mask] * (mask_type != "UNDEFINED"), ints([3, 2]), ints([1, 0])])[0], truth
    )


def test_an_int8_latent_scales_only_the_first_product():
    q, c, q_rope, r = int8s(1, 4, 512), int8s(40, 1, 512), randn(1, 4, 64).half(), randn(40, 1, 64).half()
    qk, pv = 1e-4 * (1 + randn(4).abs()), 0.01 * (1 + randn(4).abs())
    scores = (q[0].double() @ c[:, 0].double().T * qk[:, None] + q_rope[0].double() @ r[:, 0].double().T) * SCALE
    e = (scores - scores.amax(1, keepdim=True)).exp()
    truth = (127 * e).round() @ c[:, 0].double() * pv[:, None] / 127 / e.sum(1, keepdim=True)
    caches = [to_nz(torch.cat([x, x[:8]]).view(3, 16, 1, -1)) for x in (c, r)]
    out, lse = latent(4, "INT8_NZCACHE", calc_type=2).forward(
        [q, q_rope, *caches, ints([[0, 1, 2]]), ints([40]), qk, pv]
    )
    assert (out.dtype, lse.dtype) == (torch.float16, torch.float32)
    assert_close([out, lse], [truth[None], scores.logsumexp(1).view(1, 4, 1)])


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("mask_type", [0, 2, 3, 4])
def test_prefill(mask_type, padded):
    q, k, v = (randn(*shape, dtype=torch.bfloat16) for shape in ((7, 2, 24), (2, 9, 2, 24), (2, 9, 2, 16)))
    masks = {2: [torch.zeros(512, 512)], 4: [atb_mask(above(9, 9, 0) | above(9, 9, 2).T, q.dtype)]}.get(mask_type, [])
    truths = []
    for own, keys, values in zip(q.split([3, 4]), (k[0], k[1, :4]), (v[0], v[1, :4]), strict=True):
        n, m = len(own), len(keys)
        hidden = above(n, m, m - n) | (~above(n, m, m - n - 3) if mask_type == 4 else False)
        truths.append(attend(own, keys, values, hiding(hidden) if mask_type else 0.0)[0])
    keys = [x.flatten(2) if padded else torch.cat([x[0], x[1, :4]]) for x in (*k.split(16, 3), v)]
    param = atb.MultiLatentAttentionParam(2, SCALE, 2, mask_type, "CALC_TYPE_PREFILL", "KROPE_CTKV", 3)
    out = forward(param, *(x.flatten(1) for x in q.split(16, 2)), *keys, ints([3, 4]), ints([9, 4]), *masks)
    assert_close(out, torch.cat(truths).flatten(1))


def test_a_ring_over_the_new_tokens_and_two_chunks_of_context_is_causal_attention():
    q, k, v, tile = randn(7, 4, 192), randn(207, 4, 192), randn(207, 4, 128), torch.zeros(512, 512)

    def ring(calc_type, mask_type, keys, lengths, *earlier):
        param = atb.RingMLAParam(calc_type, 4, 4, SCALE, mask_type=mask_type)
        return forward(param, *q.split(128, 2), *k[keys].split(128, 2), v[keys], tile, ints(lengths), *earlier)

    results = ring("CALC_TYPE_FISRT_RING", "MASK_TYPE_TRIU", slice(200, None), [4, 3])
    for chunk in (slice(150), slice(150, 200)):  # the second sequence has no context
        results = ring("CALC_TYPE_DEFAULT", "NO_MASK", chunk, [[4, 3], [len(k[chunk]), 0]], *results)
    truths = (
        attend(q[:4], k[:204], v[:204], hiding(above(4, 204, 200))),
        attend(q[4:], k[204:], v[204:], hiding(above(3, 3, 0))),
    )
    out, lse = (torch.cat(parts) for parts in zip(*truths, strict=True))
    assert_close(results, [out, lse.T])
    top_left = ring("CALC_TYPE_FIRST_RING", "MASK_TYPE_TRIU", slice(20), [[7], [20]])
    assert_close(top_left[0], attend(q, k[:20], v[:20], hiding(above(7, 20, 0)))[0])


def rms(x, gamma, eps=1e-6):
    return x.double() * (x.double().square().mean(-1, keepdim=True) + eps).rsqrt() * gamma


def rope(x, cos, sin):
    first, second = x.double().chunk(2, -1)
    return x.double() * cos + torch.cat([-second, first], -1) * sin


@pytest.mark.parametrize(("cache_mode", "weights"), [(0, "per tensor"), (1, "per token"), (2, "nz"), (3, "float")])
def test_mla_preprocess(cache_mode, weights):
    def half(*shape):
        return randn(*shape, dtype=torch.float16, seed=sum(shape))

    def projection(outputs, depth):
        weight = half(outputs, depth) / 8 if weights == "float" else (40 * half(outputs, depth)).clamp(-99, 99).char()
        steps = [half(depth), half(1, depth)[0], torch.tensor([0.06]).half(), ints([2], torch.int8)]
        return [*steps, weight, torch.full((outputs,), 1e-4), (99 * half(outputs)).int()]

    def product(x, gamma, beta, scale, offset, weight, deq, bias):
        y = rms(x, gamma) + beta
        if weights == "float":
            return ((x.double() if weight is down[4] else y) @ weight.double().T).half()
        if weights == "per token":
            scale = y.abs().amax(1, keepdim=True) / 127
            return ((y / scale).round() @ weight.double().T * deq * scale).half()
        return (((y / scale + offset).round().clamp(-128, 127) @ weight.double().T + bias) * deq).half()

    x, down, up = half(3, 64), projection(64 + 16 + 32, 64), projection(2 * 24, 32)
    gamma, (cos, sin), wuk, slots = half(2, 64)[0], half(2, 3, 16), half(2, 8, 64) / 4, ints([17, -1, 2])
    c, r, a = product(x, *down).split([64, 16, 32], 1)
    u, w = product(a, *up).view(3, 2, 24).split([8, 16], 2)
    q_nope, q_rope = torch.einsum("thk,hkn->thn", u.double(), wuk.double()), rope(w, cos[:, None], sin[:, None])
    rows, scales = [rms(c, gamma), rope(r, cos, sin)], [torch.tensor([0.04]).half(), torch.tensor([30, 50]).half()]
    if cache_mode == 0:
        rows = [torch.cat(rows, 1)]
    if cache_mode == 2:
        rows[0], q_nope = (
            (x.round().clamp(-128, 127)).char() for x in (rows[0] / scales[0], q_nope * scales[1][:, None])
        )
        for given in (down, up):
            given[4], given[5] = forward(atb.TransdataParam(2), given[4])[0], given[5].view(torch.int32).long()
    stored = [torch.zeros(32, x.shape[1], dtype=x.dtype).index_copy(0, torch.tensor([17, 2]), x[::2]) for x in rows]
    stored = [(to_nz if cache_mode > 1 else torch.clone)(x.view(2, 16, 1, -1)) for x in stored]
    caches = [torch.zeros_like(x, dtype=torch.float16 if x.is_floating_point() else None) for x in stored]

    param = atb.MlaPreprocessParam(epsilon=0.5, cache_mode=cache_mode, quant_mode=int(weights == "per token"))
    results = forward(param, x, *down, *up, gamma, cos, sin, wuk, *[*caches, torch.empty(0)][:2], slots, *scales)
    assert all(result is cache for result, cache in zip(results[1::2], caches, strict=True))
    truths = [q_nope, stored[0], q_rope, stored[1]] if cache_mode else [torch.cat([q_nope, q_rope], 2), *stored]
    for result, truth in zip(results, truths, strict=True):
        if result.dtype == torch.int8:
            assert (result.int() - truth.int()).abs().max() <= 1
        else:
            assert_close(result, truth)


def test_the_rope_variants():
    x, gamma, r, (cos, sin), cache = randn(3, 1, 8), randn(8), randn(3, 4), randn(2, 3, 4), randn(2, 2, 1, 12)
    truth = (
        cache.double()
        .view(4, 12)
        .index_copy(0, torch.tensor([3, 0]), torch.cat([rms(x[:, 0], gamma, 0.1), rope(r, cos, sin)], 1)[:2])
    )
    with refused("slots: expected a slot below 4"):
        forward(atb.NormRopeReshapeParam(), x, gamma, r, cos, sin, ints([1, 2, 4]), cache)
    assert forward(atb.NormRopeReshapeParam(epsilon=0.1), x, gamma, r, cos, sin, ints([3, 0, -1]), cache)[0] is cache
    assert_close(cache.view(4, 12), truth)
    q, rest = randn(3, 2, 4), randn(3, 2, 5)
    out = forward(atb.RopeQConcatParam(), q.flatten(1), cos, sin, rest)
    assert_close(out, torch.cat([rope(q, cos[:, None], sin[:, None]), rest], 2))


def test_paged_cache_load_reads_back_what_was_cached_in_either_layout():
    k, v, table = randn(11, 2, 8), randn(11, 2, 16), ints([[3, 0], [1, 2]])
    slots, nd = ints([12, 13, 14, 15, 0, 1, 4, 5, 6, 7, 8]), [torch.zeros(4, 4, *x.shape[1:]) for x in (k, v)]
    nz = forward(atb.ReshapeAndCacheParam(kv_cache_cfg=2), k, v, *map(to_nz, nd), slots)
    forward(atb.ReshapeAndCacheParam(), k, v, *nd, slots)
    assert bits(nz) == bits([to_nz(cache) for cache in nd])
    assert bits(forward(atb.PagedCacheLoadParam(), *nz, table, ints([6, 5]), randn(11, 16), randn(11, 32))) == bits(
        [k, v]
    )

    param, rooms = atb.PagedCacheLoadParam(1, True, True), [randn(3, *x.shape[1:]) for x in (k, v)]
    assert bits(forward(param, *nd, table, ints([0, 2, 3]), *rooms, ints([7, 3]))) == bits([x[4:7] for x in (k, v)])
    with refused("lens: expected at most the 0 slots that the block table has left"):
        forward(param, *nd, table, ints([0, 2, 3]), *rooms, ints([7, 8]))


def test_the_deepseek_example_matches_transformers_in_one_native_call():
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "deepseek_layer.py"))
    assert example["error"] < 0.03  # each of the int8 products in a row adds about a hundredth
    assert [name for name in kernels(example["graph"], *example["inputs"]) if name.startswith("torch")] == []
