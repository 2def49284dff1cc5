"""Activations and gated pairs in a projection, attention from its formula, and results written where they go."""

import math

import pytest
import torch
import torch.nn.functional as F

import atb_py as atb

from helpers import assert_close, kernels, randn

W, W2, WIDE, ROW = randn(8, 8) / 3, randn(8, 8) / 3, randn(16, 8) / 3, randn(8)


def launches(function, *inputs):
    """Holds the graph to eager torch."""
    graph = atb.graph(function)
    assert_close(graph(*inputs), function(*inputs))
    return " ".join(kernels(graph, *inputs))


def gelu_spelled_out(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


ACTIVATIONS = [F.gelu, F.relu, F.leaky_relu, F.mish, gelu_spelled_out, lambda x: x * torch.sigmoid(1.702 * x)]


@pytest.mark.parametrize("act", ACTIVATIONS)
@pytest.mark.parametrize(
    "layer",
    [
        lambda act, x: act(F.linear(x, W, ROW)) + x,
        lambda act, x: act(torch.addmm(ROW, x.view(-1, 8), W).view(x.shape)),
        lambda act, x: act(x @ W) * F.linear(x, W2, ROW),
        lambda act, x: act((halves := F.linear(x, WIDE).chunk(2, -1))[0]) * halves[1],
        lambda act, x: (halves := F.linear(x, WIDE, WIDE[:, 0]).chunk(2, -1))[0] * act(halves[1]),
        lambda act, x: act((x @ W).mT).mT,
    ],
    ids=["plain", "addmm", "gate and up", "halves", "swapped halves", "transposed"],
)
def test_any_activation_runs_in_the_projection(layer, act):
    assert launches(lambda x: layer(act, x), randn(2, 3, 8)) == "linear"


def test_an_activation_stays_out_if_its_input_is_needed():
    assert launches(lambda x: (F.gelu(y := x @ W), y), randn(3, 8)) == "linear elementwise"


LOWEST = torch.finfo(torch.float32).min


def by_bmm(q, k, v, shown):
    q, k, v = (x.reshape(-1, *x.shape[2:]) for x in (q, k, v))
    scores = torch.baddbmm(k[:, None, :, 0].clone(), q, k.mT, alpha=0.3).view(2, 3, 4, 5) + shown * 2.0
    return torch.bmm(scores.softmax(-1).view(6, 4, 5), v)


ATTENTIONS = {
    "no mask": lambda q, k, v, shown: (q @ k.mT / 3).softmax(-1) @ v,
    "added": lambda q, k, v, shown: (q @ k.mT * 0.3 + torch.where(shown, 0.0, LOWEST)).softmax(-1) @ v,
    "filled": lambda q, k, v, shown: (q @ k.mT).masked_fill(~shown[:1], -math.inf).softmax(-1) @ v,
    "lowest": lambda q, k, v, shown: (q @ k.mT).masked_fill(~shown, LOWEST).softmax(-1) @ v,
    "by a tensor": lambda q, k, v, shown: (
        (torch.where(shown, q @ k.mT, torch.tensor(LOWEST)) + ROW[:5]).softmax(-1) @ v
    ),
    "two masks": lambda q, k, v, shown: torch.where(shown[:1], q @ k.mT + ROW[:5], -math.inf).softmax(-1) @ v,
    "scaled first": lambda q, k, v, shown: ((q * 0.5) @ (k.mT / torch.tensor(3.0))).softmax(-1) @ v,
    "one head": lambda q, k, v, shown: (q[0] @ k[0].mT + shown[0, 0] * 1.0).softmax(-1) @ v[0],
    "bmm": by_bmm,
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_from_its_formula(name):
    shown = torch.tensor([[True, True, False, True, False], [False] * 5]).view(2, 1, 1, 5)
    launched = launches(ATTENTIONS[name], randn(2, 3, 4, 8), randn(2, 3, 5, 8), randn(2, 3, 5, 6), shown).split()
    assert [kernel for kernel in launched if kernel != "elementwise"] == ["attention"]
    assert name != "scaled first" or launched == ["attention"]


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k: ((weights := (q @ k.mT).softmax(-1)) @ k, weights),
        lambda q, k: (q @ k.mT).softmax(-2) @ k,
        lambda q, k: (q @ k.mT).tanh().softmax(-1) @ k,
        lambda q, k: ((q @ k.mT + ROW[:4]) * 0.5).softmax(-1) @ k,
        lambda q, k: (q @ k.mT).masked_fill(q[..., :4] > 0, -3.0).softmax(-1) @ k,
    ],
)
def test_what_is_no_attention(function):
    assert "softmax" in launches(function, randn(2, 3, 4, 8), randn(2, 3, 4, 8))


def test_producers_write_straight_into_a_cat():
    x, y = randn(1, 3, 8), randn(1, 5, 8)
    assert launches(lambda x, y: torch.cat([x @ W, y.exp()], 1), x, y) == "linear elementwise"
    assert launches(lambda x: torch.cat([F.gelu(x @ W), x * 2], -1), randn(2, 3, 8)) == "linear elementwise"
    assert launches(lambda x: (torch.cat([y := x * 2, -x], -1), y), x) == "elementwise elementwise strided_copy"


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
def test_a_norm_takes_its_residual_before_or_after(norm):
    x, skip = randn(2, 3, 8), randn(2, 3, 8)
    assert launches(lambda x, skip: norm(x + skip, (8,), ROW), x, skip) == "norm"
    assert launches(lambda x, skip: skip + norm(x, (8,), ROW), x, skip) == "norm"
    assert launches(lambda x, skip: ((y := norm(x, (8,))) + skip, y), x, skip) == "norm elementwise"


def test_a_mask_that_is_built_from_ranges_costs_no_launch():
    def attend(q, shown):
        batch, tokens = torch.arange(q.shape[0]).view(-1, 1, 1, 1), torch.arange(q.shape[2])
        return F.scaled_dot_product_attention(q, q, q, (tokens[:, None] >= 0) & shown[batch, tokens + 0])

    graph = atb.graph(attend)
    for batch, tokens in ((2, 5), (3, 7)):
        inputs = randn(batch, 2, tokens, 8), torch.arange(tokens) <= torch.arange(batch)[:, None]
        assert_close(graph(*inputs), attend(*inputs))
        assert kernels(graph, *inputs) == ["attention"]
