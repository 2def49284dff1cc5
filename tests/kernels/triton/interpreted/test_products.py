"""Our own product on CUDA: quantized weights, experts and adapters, against float64."""

import pytest
import torch
from coded_weights import every_kind, graph_of, quantized
from torch.nn.functional import silu

import atb_py as atb
from atb_py.graphs.tracing.traced import record
from atb_py.ops.linear.adapter_linear import AdapterLinear, as_panels

from helpers import assert_close, ints, kernels, randn
from simulated import ON_ASCEND

pytestmark = [
    pytest.mark.skipif(ON_ASCEND, reason="the kernel serves CUDA alone"),
    pytest.mark.filterwarnings("error:atb-py"),
]

DENSE = ["product", "product"]  # for few rows, and for many
GROUPED = ["expert_tiles", *DENSE]


def by_experts(x, values, experts):
    return (values.double()[experts] @ x.double()[:, None, :, None]).squeeze(3)


@every_kind
def test_a_files_codes_are_never_widened(kind):
    weight, values = quantized(kind, 20, 296)
    graph, x = graph_of(lambda x: atb.linear(x, weight)), randn(3, 296).half()
    assert_close(graph(x), x.double() @ values.half().double().T)  # a tensor core takes both in x's dtype
    assert kernels(graph, x) == DENSE
    assert weight.held is None


@every_kind
def test_an_embedding_reads_its_rows_from_the_codes(kind):
    weight, values = quantized(kind, 20, 1064)
    graph, ids = graph_of(lambda ids: atb.gather(weight, ids)), ints([19, 0, 7, 20, -1])
    assert_close(graph(ids), torch.cat([values[ids[:3]], torch.zeros(2, 1064)]))
    assert kernels(graph, ids) == ["coded_rows"]
    assert weight.held is None


@pytest.mark.parametrize("tokens", [3, 70])
def test_coded_experts_with_a_bias_and_a_gate_that_alternates(tokens):
    (weight, values), bias = quantized("4 bits, with zero points", 2, 72, 104), randn(2, 72)
    x, experts = randn(tokens, 104), (torch.arange(tokens)[:, None] % 17 == 1).long()

    def gate(y):
        return silu(y[..., ::2]) * (y[..., 1::2] + 1)

    graph = graph_of(lambda x, experts: gate(atb.grouped_linear(x, weight, experts, bias=bias)))
    assert_close(graph(x, experts), gate(by_experts(x, values, experts) + bias[experts]))
    assert kernels(graph, x, experts) == GROUPED


def on_the_grid(bits, *shape):
    """A weight that quantizing leaves as it is."""
    extreme = {8: 127, 4: -8}[bits]
    codes = torch.randint(1 - abs(extreme), abs(extreme), shape, generator=torch.Generator().manual_seed(0))
    codes[..., ::32] = extreme
    return (codes * 2.0 ** -(bits + torch.arange(shape[-2])[:, None] % 3)).bfloat16()


@pytest.mark.parametrize("bits", [8, 4])
def test_quantize_takes_projections_and_experts(bits):
    weight, experts = on_the_grid(bits, 3, 40, 72), ints([[2, 0], [0, 1]])
    dense = graph_of(lambda x: atb.linear(x, weight[0]), bits=bits)
    for x in (randn(2, 72).bfloat16(), randn(130, 72).bfloat16()):
        assert_close(dense(x), x.double() @ weight[0].double().T)
    assert kernels(dense, x) == DENSE
    grouped = graph_of(lambda x, experts: atb.grouped_linear(x, weight, experts), bits=bits)
    assert_close(grouped(x[:2], experts), by_experts(x[:2], weight, experts))
    held = grouped.setup([x[:2], experts])._schedule.constants
    assert sum(tensor.nbytes for tensor in held) < weight.nbytes * (bits + 2.5) / 16


@pytest.mark.parametrize(("dtype", "step"), [(torch.float32, 1), (torch.bfloat16, 2)])
def test_adapters(dtype, step):
    x, matrices, rows, residual = randn(4, 35), randn(3, 40, 35).to(dtype), ints([2, 0, 2, 1]), randn(4, 40)
    inputs = x, torch.stack([as_panels(matrix, step) for matrix in matrices]), rows, residual
    graph = atb.graph(lambda *inputs: record(AdapterLinear(40), *inputs)[0])
    assert_close(graph(*inputs), by_experts(x, matrices, rows[:, None])[:, 0] + residual)
    assert kernels(graph, *inputs) == GROUPED


def test_an_id_out_of_range_gives_zeros():
    x, weight, experts = randn(3, 8), randn(2, 5, 8), torch.tensor([[1, -1], [2, 2**32], [-(2**63), 0]])
    valid = (experts >= 0) & (experts < 2)
    truth = (by_experts(x, weight, experts * valid) + 1) * valid[..., None]
    assert_close(atb.grouped_linear(x, weight, experts, bias=torch.ones(2, 5)), truth)


def test_a_mixture_sorts_its_choices_once():
    gate_up, down = randn(3, 16, 8), randn(3, 8, 8)

    def mixture(x):
        weights, experts = atb.route(x[:, :3], 2)
        return atb.grouped_linear(atb.grouped_linear(x, gate_up, experts, swiglu=True), down, experts, weights)

    assert kernels(atb.graph(mixture), randn(4, 8)) == ["route", *GROUPED, *DENSE, "weighted_sum"]
