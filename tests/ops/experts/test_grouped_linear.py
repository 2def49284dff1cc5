"""Routing and the grouped product, against formulas written out token by token in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import atb_py as atb
from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.passes import Options
from atb_py.kernels.packing import Wishes


def mixture(router, gate_up, down, k, normalize=True, options=None):
    def forward(x):
        weights, experts = atb.route(atb.linear(x, router), k, normalize=normalize)
        return atb.grouped_linear(atb.grouped_linear(x, gate_up, experts, swiglu=True), down, experts, weights)

    return FunctionGraph(forward, options) if options else forward


def random_weights(count, hidden, inner):
    shapes = [(count, hidden), (count, 2 * inner, hidden), (count, hidden, inner)]
    return [torch.randn(shape) / shape[-1] ** 0.5 for shape in shapes]


def formula(x, router, gate_up, down, k, normalize):
    out = torch.zeros_like(x, dtype=torch.float64)
    for row, token in zip(out, x.double(), strict=True):
        shares, chosen = (router.double() @ token).softmax(0).topk(k)
        for share, e in zip(shares / shares.sum() if normalize else shares, chosen, strict=True):
            gate, up = (gate_up[e].double() @ token).chunk(2)
            row += share * (down[e].double() @ (gate * gate.sigmoid() * up))
    return out


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 30), st.integers(1, 20), st.integers(1, 70), st.integers(1, 70), st.booleans(), st.data())
def test_a_mixture_follows_its_formula(tokens, count, hidden, inner, normalize, data):
    torch.manual_seed(0)
    k, x, weights = data.draw(st.integers(1, count)), torch.randn(tokens, hidden), random_weights(count, hidden, inner)
    forward = mixture(*weights, k, normalize)
    for run in (forward, atb.graph(forward)):
        torch.testing.assert_close(run(x).double(), formula(x, *weights, k, normalize), atol=2**-14, rtol=2**-14)


def test_int8_experts_follow_the_formula_on_weights_that_int8_holds():
    torch.manual_seed(0)
    weights = []
    for weight in random_weights(5, 832, 64):
        steps = weight.abs().amax(-1, keepdim=True) / 127
        weights.append((weight / steps).round() * steps)
    x, graph = torch.randn(30, 832), mixture(*weights, 2, options=Options(weights=Wishes(bits=8)))
    torch.testing.assert_close(graph(x).double(), formula(x, *weights, 2, True), atol=2**-11, rtol=2**-11)
    assert "int8 experts" in str(graph.explain(x))


@pytest.mark.parametrize("options", [None, Options(), Options(weights=Wishes(bits=8))], ids=["given", "packed", "int8"])
def test_bits_depend_on_neither_batch_nor_threads(options):
    torch.manual_seed(0)
    forward = mixture(*(w.bfloat16() for w in random_weights(6, 896, 96)), 2, options=options)
    x, threads = torch.randn(300, 896), torch.get_num_threads()
    whole = forward(x)
    try:
        torch.set_num_threads(3)
        for rows in (slice(0, 1), slice(7, 9), slice(250, 271)):
            assert torch.equal(forward(x[rows]), whole[rows])
    finally:
        torch.set_num_threads(threads)


def test_a_clamped_gate_with_a_bias_follows_its_formula():
    torch.manual_seed(0)
    x, weight, bias, experts = torch.randn(9, 20), torch.randn(4, 70, 20), torch.randn(4, 70), torch.randint(4, (9, 2))
    gate, up = (torch.einsum("td,tcnd->tcn", x.double(), weight.double()[experts]) + bias[experts]).chunk(2, 2)
    gate, up = gate.clamp(max=3), up.clamp(-3, 3)
    y = atb.grouped_linear(x, weight, experts, swiglu=True, bias=bias, activation="fast_gelu", limit=3, up_offset=1)
    torch.testing.assert_close(y.double(), (up + 1) * gate * (1.702 * gate).sigmoid(), atol=2**-14, rtol=2**-14)


def test_a_bias_and_groups_steer_only_the_choice():
    scores, bias = torch.tensor([[0.9, 0.1, 0.6, 0.5, 0.3, 0.2]]), torch.tensor([0, 0, 0, 0.2, 0, 0])
    options = {"scores": "sigmoid", "bias": bias, "groups": 3, "group_top": 2, "scale": 2.2}
    weights, experts = atb.route(scores.logit(), 2, **options)
    assert experts.tolist() == [[3, 2]]
    torch.testing.assert_close(weights, torch.tensor([[1.0, 1.2]]))


def test_experts_that_nobody_chose_never_reach_the_result():
    weight = torch.full((4, 3, 2), torch.nan)
    weight[2] = 1
    assert atb.grouped_linear(torch.ones(5, 2), weight, torch.full((5, 1), 2)).eq(2).all()


def test_ties_go_to_the_lower_id():
    weights, experts = atb.route(torch.tensor([[0.0, 1, 1, 1]]), 2)
    assert (weights.tolist(), experts.tolist()) == ([[0.5, 0.5]], [[1, 2]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w, e: atb.grouped_linear(x, w, e + 4), r"experts: expected an index in \[0, 4\), got 4"),
        (lambda x, w, e: atb.grouped_linear(x, w, e - 1), "got -1"),
        (lambda x, w, e: atb.grouped_linear(x[:1], w, e), r"x: expected shape \[5, 2\]"),
        (lambda x, w, e: atb.grouped_linear(x, w, e, swiglu=True), "as many rows for up as for the gate"),
        (lambda x, w, e: atb.grouped_linear(x, w, e, x), r"weights: expected shape \[5, 1\]"),
        (lambda x, w, e: atb.route(x, 3), "k: expected from 1 to the 2 experts, got 3"),
        (lambda x, w, e: atb.route(x, 1, scores="tanh"), "scores: expected one of"),
        (lambda x, w, e: atb.route(x, 2, groups=2), "k: expected at most the 1 experts of the kept groups"),
        (lambda x, w, e: atb.route(x, 1, kept_groups=2), "kept_groups: expected at most the 1 groups"),
        (lambda x, w, e: atb.route(x, 1, groups=0), "groups: expected a count of at least 1"),
        (lambda x, w, e: atb.grouped_linear(x, w, e, bias=x), r"bias: expected shape \[4, 3\]"),
        (lambda x, w, e: atb.grouped_linear(x, w, e, limit=7.0), "swiglu: expected True with a limit"),
        (lambda x, w, e: atb.grouped_linear(x, w, e, activation="swiglu_forward"), "a function of one value"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(atb.AtbError, match=message):
        call(torch.ones(5, 2), torch.ones(4, 3, 2), torch.zeros(5, 1, dtype=torch.int32))
