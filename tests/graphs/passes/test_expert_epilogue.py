"""Biases, gates and the weighted sum, written in plain torch around the grouped product."""

import pytest
import torch
import torch.nn.functional as F

import atb_py as atb

from helpers import assert_close, kernels, randn

GATE_UP, GATE_UP_BIAS, DOWN, DOWN_BIAS = randn(5, 80, 24) / 3, randn(5, 80), randn(5, 24, 40) / 6, randn(5, 24)
X, WEIGHTS, EXPERTS = randn(7, 24), randn(7, 2), torch.arange(14).view(7, 2) % 5


def launches(function, *inputs):
    graph = atb.graph(function, strict=True)
    assert_close(graph(*inputs), function(*inputs))
    return " ".join(kernels(graph, *inputs))


def clamped(gate, up):
    gate, up = gate.clamp(max=1.5), up.clamp(-1.5, 1.5)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


GATES = {
    "SwiGLU": lambda y: F.silu(y[..., :40]) * y[..., 40:],
    "up first": lambda y: y.chunk(2, -1)[0] * F.gelu(y.chunk(2, -1)[1]),
    "clamped": lambda y: clamped(*y.chunk(2, -1)),
    "clamped, alternating": lambda y: clamped(y[..., ::2], y[..., 1::2]),
    "the unit call": atb.swiglu,
}


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_experts_with_biases_take_three_launches(gate, dtype):
    def experts(x, ids, weights):
        inner = GATES[gate](atb.grouped_linear(x, GATE_UP, ids) + GATE_UP_BIAS[ids])
        return ((DOWN_BIAS[ids] + atb.grouped_linear(inner, DOWN, ids)) * weights[..., None]).sum(1)

    assert launches(experts, X, EXPERTS.to(dtype), WEIGHTS) == "linear linear weighted_sum"


def test_an_activation_without_a_gate():
    assert launches(lambda x, ids: atb.grouped_linear(x, GATE_UP, ids).relu().square(), X, EXPERTS) == "linear"


def test_a_dense_projection_takes_the_same_gates():
    weight, bias = GATE_UP[0], GATE_UP_BIAS[0]
    assert launches(lambda x: GATES["clamped, alternating"](F.linear(x, weight, bias)), X) == "linear"
    assert launches(lambda x: clamped(F.linear(x, weight), F.linear(x, GATE_UP[1], bias)), X) == "linear"


def test_the_bias_of_other_experts_stays_apart():
    def other_bias(x, ids, others):
        return atb.grouped_linear(x, GATE_UP, ids) + GATE_UP_BIAS[others]

    assert "gather" in launches(other_bias, X, EXPERTS, EXPERTS.flip(1))


def test_a_sum_over_another_axis_stays_apart():
    assert "weighted_sum" not in launches(lambda y, weights: (y * weights[:, None]).sum(1), randn(7, 2, 2), WEIGHTS)
