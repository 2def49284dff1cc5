"""The layouts, scalings, int8 queries and compressed caches of ATB's attention Params, and its two sparse ones."""

import pytest
import torch

import atb_py as atb

from attending import (
    HEADS,
    KV_HEADS,
    SCALE,
    WIDTH,
    causal,
    formula,
    hiding,
    paged,
    paged_attention,
    rows,
    self_attention,
    top_left,
    triangle,
)
from helpers import assert_close, bits, forward, int8s, ints, kernels, randn, refused, threads

F32 = torch.float32
SHARED = torch.arange(HEADS) // (HEADS // KV_HEADS)


def sequences(lengths, tokens):
    return randn(tokens, HEADS, WIDTH), rows(lengths, F32), rows(lengths, F32)


def test_rope_by_position_starts_each_sequence_at_row_0():
    q, k, cos, sin = randn(2, 3, 4, 8), randn(2, 3, 1, 8), randn(9, 8), randn(9, 8)
    positions = torch.tensor([0, 1, 0, 1, 2, 3]).view(2, 3, 1)
    truths = [x.double() * cos[positions] + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin[positions] for x in (q, k)]
    assert_close(forward(atb.RopeParam(2, 1), q, k, cos, sin, ints([2, 0, 4])), truths)
    with refused("at most the table's 3 rows, got 4"):
        forward(atb.RopeParam(2, 1), q, k, cos[:3], sin[:3], ints([2, 4]))
    with refused("counts that sum to the 6 positions"):
        forward(atb.RopeParam(2, 1), q, k, cos, sin, ints([2, 3]))


def test_the_clamp_comes_after_logn_and_before_the_mask():
    (q, [k], [v]), logn, mask = sequences([140], 140), 1 + randn(150).abs(), randn(140, 140)
    operation = self_attention("PA_ENCODER", "NORM", clamp_type=1, clamp_min=-0.5, clamp_max=1, scale_type=1)
    scores = torch.einsum("ihd,jhd->hij", q.double(), k.double()[:, SHARED]) * SCALE * logn[:140, None]
    truth = torch.einsum("hij,jhd->ihd", (scores.clamp(-0.5, 1) + mask).softmax(2), v.double()[:, SHARED])
    assert_close(operation.forward([q, k, v, mask, ints([140]), logn]), truth)
    with refused("at most logn's 139 positions"):
        operation.forward([q, k, v, mask, ints([140]), logn[:139]])


def test_heads_first_sequences_are_padded():
    q, k, v = randn(2, HEADS, 5, WIDTH), randn(2, KV_HEADS, 7, WIDTH), randn(2, KV_HEADS, 7, WIDTH)
    truth, lengths = torch.zeros(2, HEADS, 5, WIDTH), [[2, 5], [7, 6]]
    for s, (queries, keys) in enumerate(zip(*lengths, strict=True)):
        own = [x[s, :, :n].transpose(0, 1) for x, n in ((q, queries), (k, keys), (v, keys))]
        truth[s, :, :queries] = formula(own[0], own[1:2], own[2:], [queries]).transpose(0, 1)
    assert_close(self_attention("PA_ENCODER", input_layout=1).forward([q, k, v, ints(lengths)]), truth)
    caches = (torch.stack([randn(*x.shape), x]) for x in (k, v))
    bypass = self_attention("UNDEFINED", "NORM", input_layout=1, kvcache_cfg=1)
    assert_close(bypass.forward([q, *caches, torch.zeros(7, 7), ints(lengths[1]), ints(lengths[0]), ints([1])]), truth)


def test_the_contiguous_modes_take_rank_4():
    q, ks, vs = sequences([3, 3], 6)
    inputs = [q.view(2, 3, HEADS, WIDTH), torch.stack(ks), torch.stack(vs), *torch.zeros(2, 1, 2, 8, KV_HEADS * WIDTH)]
    out = self_attention("ENCODER").forward([*inputs, ints([3, 3]), ints([3, 3]), ints([0])])
    assert_close(out, formula(q, ks, vs, 3).view(2, 3, -1))


@pytest.mark.parametrize(("ring", "length"), [(0, 9), (1, 4)])
def test_a_sliding_decoder_takes_no_mask_and_may_keep_a_ring(ring, length):
    operation = self_attention("DECODER", "SLIDING_WINDOW_NORM", window_size=4, cache_type=ring)
    (q, [k], [v]), caches = sequences([9], 9), torch.full((2, 1, 1, length, KV_HEADS * WIDTH), torch.nan)
    steps = [
        operation.forward([*(x[[t]].flatten(1) for x in (q, k, v)), *caches, ints([t + 1]), ints([1]), ints([0])])[0]
        for t in range(9)
    ]
    assert_close(torch.cat(steps), formula(q, [k], [v], [9], lambda _, d: hiding((d < 0) | (d >= 4))).flatten(1))


@pytest.mark.parametrize("size", [9, 4])
def test_a_sliding_decoder_may_also_be_given_a_mask(size):
    operation = self_attention("DECODER", "SLIDING_WINDOW_NORM", window_size=4, kvcache_cfg="K_BYPASS_V_BYPASS")
    q, [k], [v] = sequences([9], 1)
    before, after = [q, *(x.view(1, 1, 9, -1) for x in (k, v))], [ints([9]), ints([1]), ints([0])]
    truth = formula(q, [k], [v], [1], lambda _, d: hiding(d >= 4))
    assert operation.input_num == 7
    for mask in ([torch.full((size, size), -1e4).triu(1)], []):
        inputs, builder = [*before, *mask, *after], atb.Builder()
        node = builder.add_node([builder.add_input(f"x{i}") for i in range(len(inputs))], operation)
        builder.mark_output(node.get_output(0))
        assert_close(operation.forward(inputs), truth)
        assert_close(builder.build().forward(inputs), truth)
    with refused("layer_id: expected a tensor, got None"):
        operation.forward([*before, *after[:2], None])


def test_a_sequence_that_does_not_run_is_not_written_and_gives_zeros():
    (q, ks, vs), running, logn = sequences([3, 2, 4], 3), ints([1, 0, 1]), torch.tensor([2.0, 1, 0.5])
    truth = formula(q * logn[:, None, None], ks, vs, 1) * running[:, None, None]
    caches = [
        torch.nn.utils.rnn.pad_sequence([x[:-1].flatten(1) for x in xs] + [torch.zeros(4, 80)], True)[:3]
        for xs in (ks, vs)
    ]
    new = [torch.stack([x[-1] for x in xs]) for xs in (ks, vs)]
    operation = self_attention("DECODER", batch_run_status_enable=True, scale_type=1)
    assert_close(
        operation.forward([q, *new, *caches, ints([3, -5, 4]), ints([1, 1, 1]), ints([7]), running, logn]), truth
    )
    assert not caches[0][1, 1:].any()
    operation = paged_attention(batch_run_status_enable=True, scale_type=1)
    assert_close(operation.forward([q, *paged(ks, vs), running, logn]), truth)


def test_paged_norm_masks_of_rank_2_are_one_shared_row_or_go_by_position():
    (q, ks, vs), mask, counts = sequences([140, 3], 5), randn(150, 150), [3, 2]
    out = paged_attention(mask_type=1).forward([q[:2], *paged(ks, vs), mask[:1]])
    assert_close(out, formula(q[:2], ks, vs, 1, top_left([mask, mask])))
    out = paged_attention(mask_type=1).forward([q[:2], *paged(ks, vs), mask])
    assert_close(out, formula(q[:2], ks, vs, 1, top_left([mask[139:], mask[2:]])))
    out = paged_attention(mask_type=1, calc_type=1).forward([q, *paged(ks, vs), mask, ints(counts)])
    assert_close(out, formula(q, ks, vs, counts, top_left([mask[137:], mask[1:]])))
    out = paged_attention(mask_type=4, calc_type=1).forward([q, *paged(ks, vs), triangle(128, F32), ints(counts)])
    assert_close(out, formula(q, ks, vs, counts, causal))


def test_a_latent_cache_is_its_own_values_and_q_scale_counts():
    q, ks, _ = sequences([140, 3], 2)
    k, _, *places = paged(ks, ks)
    operation = paged_attention(mla_v_head_size=32, q_scale=0.5, has_quant_offset=True, out_data_type=1)
    assert_close(operation.forward([q, k, *places]), formula(q / 2, ks, [k[..., :32] for k in ks], 1))
    assert kernels(operation, q, k, *places) == ["attention"]


@pytest.mark.parametrize("mode", ["online", "paged offline", "ragged offline"])
def test_int8_queries_round_their_weights_against_the_largest_of_all(mode):
    q, k, v = int8s(1, HEADS, WIDTH), int8s(300, KV_HEADS, WIDTH), int8s(300, KV_HEADS, WIDTH)
    qk, pv, p = (size * (1 + randn(HEADS).abs()) for size in (2e-4, 0.01, 9))
    scores = torch.einsum("hd,jhd->hj", q[0].double(), k.double()[:, SHARED]) * qk[:, None] * SCALE
    e, p = (scores - scores.amax(1, keepdim=True)).exp(), 1 / p if mode == "ragged offline" else p
    weights = {
        "online": (127 * e).round() / 127,
        "paged offline": (e * p[:, None]).round(),
        "ragged offline": (e / p[:, None]).round() * p[:, None],
    }[mode]
    truth = torch.einsum("hj,jhd->hd", weights, v.double()[:, SHARED]) * pv[:, None] / e.sum(1, keepdim=True)
    fields = {"quant_type": 3 if mode == "online" else 2, "out_data_type": atb.ACL_FLOAT16}
    if mode == "ragged offline":
        inputs = [q, k, v, ints([[1], [300]]), qk, ints([0] * HEADS), pv, ints([0] * HEADS), p]
        [out] = self_attention("PA_ENCODER", **fields).forward(inputs)
    else:
        with threads(3):
            [out] = paged_attention(**fields).forward([q, *paged([k], [v]), qk, pv, *[p] * (mode != "online")])
    assert out.dtype == torch.float16
    assert_close(out, truth[None])


def test_a_compressed_cache_has_rows_for_each_head_of_each_sequence():
    (q, ks, vs), slots = sequences([9, 6], 2), ints([0, 16, 32, 48])
    wins, offsets = [4, 0, 3, 2], [2, 1, -1, 4]

    def kept(x, win, offset, kind):
        if kind == "last":
            return x[len(x) - win :]
        mean = [x[offset : offset + win].mean(0, keepdim=True)] if kind == "mean" else []
        return x if offset < 0 or not win else torch.cat([x[:offset], *mean, x[offset + win :]])

    writers = {
        "last": atb.ReshapeAndCacheParam(1),
        "none": atb.ReshapeAndCacheOmniParam(),
        "mean": atb.ReshapeAndCacheParam(2),
    }
    for kind, param in writers.items():
        caches = torch.zeros(2, 8, 8, 1, WIDTH)
        inputs = [torch.cat(ks), torch.cat(vs), *caches, slots, ints(wins), ints([9, 6]), ints(offsets)]
        forward(param, *inputs[: 7 if kind == "last" else 8])
        heads = [[kept(xs[i // 2][:, i % 2], wins[i], offsets[i], kind) for i in range(4)] for xs in (ks, vs)]
        for cache, runs in zip(caches, heads, strict=True):
            assert_close(
                cache.view(4, 16, WIDTH), torch.stack([torch.cat([x, torch.zeros(16 - len(x), WIDTH)]) for x in runs])
            )

    razor, lengths = randn(8, 8), [len(x) for x in heads[0]]
    [out] = paged_attention(compress_type=2).forward([q, *caches, torch.arange(8).view(4, 2), ints(lengths), razor])
    for i, (own, k, v) in enumerate(zip(q.view(4, -1, WIDTH).double(), *heads, strict=True)):
        weights = ((own @ k.double().T + razor.view(4, 16)[i, : len(k)]) * SCALE).softmax(1)
        assert_close(out.view(4, -1, WIDTH)[i], weights @ v.double())

    before, inputs[4] = bits(caches), ints([0, 5, 32, 48])
    with refused("slots: expected at least 6, where the rows of another head end"):
        forward(param, *inputs)
    assert bits(caches) == before


def test_razor_attention_sees_a_band_of_each_tile_and_all_text():
    tile, queries, keys = 400, 2 * 400 + 3, 400 + 5
    q, k, v = randn(2 * queries, 16), randn(2 * keys, 16), randn(2 * keys, 16)
    steps = [[i % tile // 128 for i in range(count)] for count in (800, 400)]
    hidden = torch.nn.functional.pad(
        torch.tensor([[not a - 2 < b < a + 1 for b in steps[1]] for a in steps[0]]), (0, 5, 0, 3)
    )
    scores = q.double().view(2, -1, 16) @ k.double().view(2, -1, 16).mT / 4 + hiding(hidden)
    param = atb.RazorFusionAttentionParam(1, 1, 0.25, tile, 256, 128, 2, 1, 3, 5)
    assert_close(forward(param, q, k, v), (scores.softmax(2) @ v.double().view(2, -1, 16)).flatten(0, 1))


def test_relay_attention_sees_its_prefix_and_then_its_own_keys():
    q, (k, v), (k_share, v_share) = (
        randn(3, HEADS, WIDTH),
        randn(2, 3, 5, KV_HEADS, WIDTH),
        randn(2, 2, 140, KV_HEADS, WIDTH),
    )
    ks, vs = (
        [torch.cat([shared[1, :130], own[0, :4]]), own[1], shared[0, :7]]
        for shared, own in ((k_share, k), (v_share, v))
    )
    inputs = [q.flatten(1), k, v.flatten(2), k_share, v_share, torch.empty(0), ints([1, 1, 1])]
    param, prefixes = atb.RelayAttentionParam(HEADS, SCALE, KV_HEADS), (ints([1, -1, 0]), ints([7, 130]))
    assert_close(forward(param, *inputs, ints([134, 5, 7]), *prefixes), formula(q, ks, vs, 1).flatten(1))
    with refused("kv_len: expected a length that includes the 130 shared keys"):
        forward(param, *inputs, ints([4, 5, 7]), *prefixes)
