"""DeepSeek's routing, and ATB's products over rows that are sorted by expert."""

import pytest
import torch
from torch.nn.functional import silu
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

import atb_py as atb

from helpers import assert_close, forward, int8s, ints, kernels, randn, refused


def test_routing_is_transformers_and_one_launch():
    router = DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=16)).requires_grad_(False)
    router.weight.copy_(randn(256, 16) / 4)
    router.e_score_correction_bias.copy_(randn(256) / 9)
    logits, weights, ids = router(randn(20, 16))
    operation = atb.Operation(atb.FusedAddTopkDivParam(8, 4, 2, 8, scale=2.5))
    ours = operation.forward([logits, router.e_score_correction_bias])
    assert_close(
        torch.zeros(20, 256).scatter(1, ours[1].long(), ours[0]), torch.zeros(20, 256).scatter(1, ids, weights)
    )
    assert kernels(operation, logits, router.e_score_correction_bias) == ["route"]


def test_outside_the_best_groups_a_score_is_zero_and_ties_go_to_the_first():
    x, bias = torch.zeros(1, 6), torch.tensor([-0.75, 0.5, 0.5, -0.9, 0.25, 0.25])
    weights, ids = forward(atb.FusedAddTopkDivParam(3, 1, 1, 3, is_norm=False, scale=9), x, bias)
    assert (weights.tolist(), ids.tolist()) == ([[0.5] * 3], [[1, 2, 3]])
    # The second of the whole order is expert 2, so the draw is 100000007 % 9 / 9 = 8 / 9.
    mapping = ints([1, 4, 9, 2, 1, 1]), torch.arange(60, dtype=torch.int32).view(6, 10)
    mapped = atb.FusedAddTopkDivParam(3, 1, 1, 3, enable_expert_mapping=True)
    assert forward(mapped, x, bias, *mapping)[1].tolist() == [[13, 28, 31]]
    with refused(r"mapping_num: expected an index in \[0, 6\)"):
        forward(mapped, x, bias, mapping[0], mapping[1][:, :5])


def dynamic(x):
    scale = x.abs().amax(1) / 127
    return (x / scale[:, None]).round(), scale


def test_swiglu_quant_rounds_once():
    x = randn(5, 66, dtype=torch.bfloat16)
    (values, scale), truths = forward(atb.SwigluQuantParam(), x), dynamic(silu(x[:, :33].double()) * x[:, 33:])
    assert_close([values, scale], [truths[0].char(), truths[1]])


@pytest.mark.parametrize("int8", [False, True])
def test_up_and_down_follow_gating(int8):
    ids = ints([[0, 3], [3, 1], [1, 0], [3, 0], [1, 3]])
    tokens, ends, order = forward(atb.GatingParam(2, 4), ids.flatten(), ints(range(10)))
    make, fields = (int8s, {"out_data_type": atb.ACL_FLOAT16}) if int8 else (randn, {})
    x, rows, weight = make(5, 40), make(10, 40), make(4, 33, 40)
    scales = [0.01 * randn(*shape) if int8 else torch.ones(shape) for shape in ((4, 33), (5,), (10,))]
    chosen = (weight.double() * scales[0][..., None])[ids.flatten()[order]]

    up = forward(atb.GroupedMatmulWithRoutingParam(True, 2, **fields), x, weight, ends, tokens, *scales[:2] * int8)
    assert_close(up, torch.einsum("rnk,rk->rn", chosen, (x.double() * scales[1][:, None])[tokens]))
    down = atb.GroupedMatmulWithRoutingParam(False, 2, "GROUPED_MATMUL_DOWN", **fields)
    parts = torch.einsum("rnk,rk->rn", chosen, rows.double() * scales[2][:, None])
    for used in (10, 7):  # with experts on other devices, the last rows belong to none
        out = forward(down, rows, weight.mT, ends.clamp(max=used), tokens, *scales[::2] * int8)
        assert_close(out, parts.new_zeros(5, 33).index_add(0, tokens[:used], parts[:used]))
    with refused("group ends: expected running totals of at most 10"):
        forward(down, rows, weight.mT, ends.flip(0), tokens, *scales[::2] * int8)


def is_near_a_tie(x):
    """fp32 may then round a value to the other int8, which is no error."""
    steps = x / dynamic(x)[1][:, None]
    return ((steps - steps.floor() - 0.5).abs() < 2**-20 * steps.abs()).any()


@pytest.mark.parametrize(("permute", "run"), [("PERMUTE_N256", 256), ("PERMUTE_N128", 128)])
def test_int8_mlps(permute, run):
    owners, inner = [0, 0, 2, 2, 2, 2], None
    while inner is None or is_near_a_tie(inner):
        x, w1, w2 = int8s(6, 32), int8s(3, 32, 512), int8s(3, 32, 256)
        s1, s2, by_token = 0.01 * randn(3, 512), 0.001 * randn(3, 32), 0.01 * randn(6).abs()
        y = torch.einsum("mk,mkn->mn", x.double(), w1.double()[owners]) * s1[owners] * by_token[:, None]
        gate, up = y.view(6, -1, 2, run // 2).unbind(2)
        inner = (silu(gate) * up).flatten(1)
    hidden, scale = dynamic(inner)
    truth = torch.einsum("mn,mkn->mk", hidden, w2.double()[owners]) * s2[owners] * scale[:, None]
    grouped = atb.GmmDeqSwigluQuantGmmDeqParam(weight_up_permute_type=permute)
    assert_close(forward(grouped, x, w1, s1, by_token, ints([2, 2, 6], torch.int64), w2, s2), truth)
    nz1, nz2 = (forward(atb.TransdataParam("ND_TO_FRACTAL_NZ"), w)[0] for w in (w1, w2))
    assert_close(forward(grouped, x, nz1, s1, by_token, ints([2, 2, 6]), nz2, s2), truth)
    dense = atb.MmDeqSwigluQuantMmDeqParam(weight_up_permute_type=permute)
    assert_close(forward(dense, x[2:], w1[2], s1[2], by_token[2:], w2[2], s2[2]), truth[2:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_inplace_add_cuts_the_reduction(dtype):
    x, weight, accum = randn(100, 300, dtype=dtype), randn(300, 40, dtype=dtype), randn(300, 40)
    truth = accum + torch.cat([x[:, lo:hi].double() @ weight[lo:hi].double() for lo, hi in ((0, 7), (7, 7), (7, 290))])
    assert (
        forward(atb.GroupedMatmulInplaceAddParam(True), x.T, weight, ints([7, 7, 290], torch.int64), accum)[0] is accum
    )
    assert_close(accum, truth)
