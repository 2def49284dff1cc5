"""Quantized weights, on every processor that this machine can act as, against float64."""

import pytest
import torch
from coded_weights import BF16, F16, F32, U8, every_kind, graph_of, quantized, uniform_rows
from torch.nn.functional import silu

import atb_py as atb
from atb_py.kernels.coded import E4M3_NUMBERS, INT8_NUMBERS
from atb_py.kernels.cpu import isa
from atb_py.models.checkpoints.schemes import words

from helpers import assert_close, bits, kernels, on_processor, randn


@pytest.fixture(scope="module", autouse=True, params=[*(p.name for p in isa.available()), "plain-amx"])
def _processor(request):
    with on_processor(request.param):
        yield


def on_the_grid(rows, depth):
    """Activations that int8 holds exactly: whole numbers of a unit, with 127 of them in each group."""
    counts = torch.randint(-127, 128, (rows, depth), generator=torch.Generator().manual_seed(2))
    counts[:, ::32] = torch.where(counts[:, ::32] < 0, -127, 127)
    return counts / 128


@every_kind
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(("columns", "depth"), [(200, 72), (40, 1104)])
def test_against_float64_with_the_same_bits_in_any_batch(kind, fast, columns, depth):
    weight, values = quantized(kind, columns, depth)
    graph, x = graph_of(lambda x: atb.linear(x, weight), fast=fast), on_the_grid(37, depth)
    assert_close(graph(x), x.double() @ values.T)
    assert weight.held is None
    x = randn(37, depth)
    whole = graph(x)
    for rows in (1, 2, 3, 4, 7, 8, 17):
        assert bits(graph(x[-rows:])) == bits(whole[-rows:]), rows


@pytest.mark.parametrize("numbers", [range(-8, 8), range(-16, 16), range(-32, 32), INT8_NUMBERS, E4M3_NUMBERS], ids=len)
@pytest.mark.parametrize("rows", [1, 5])
def test_each_code_by_the_largest_activations(numbers, rows):
    weight, wanted = uniform_rows(numbers), torch.tensor(numbers, dtype=F32).expand(rows, -1) * 64 * 127
    graph = graph_of(lambda x: atb.linear(x, weight), fast=True)
    for sign in (1, -1):
        found = graph(torch.full((rows, 64), sign * 127.0))
        torch.testing.assert_close(found, sign * wanted, rtol=0, atol=0, equal_nan=True)


@every_kind
def test_the_embedding_and_the_reference_give_the_values(kind):
    weight, values = quantized(kind, 40, 1104)
    graph, rows = graph_of(lambda rows: atb.gather(weight, rows)), torch.arange(40)
    assert kernels(graph, rows) == ["embedding"]
    for result in (graph(rows), weight.read()):
        assert (result - values).abs().max() <= 2**-21 * values.abs().max()


def test_weights_are_joined_only_if_they_are_coded_alike():
    (a, b, c), values = zip(
        *(quantized(kind, 48, 64, seed=i) for i, kind in enumerate(["4 bits", "6 bits", "4 bits"])), strict=True
    )
    x = on_the_grid(3, 64)
    siblings = graph_of(lambda x: [atb.linear(x, weight) for weight in (a, b, c)], fast=True)
    assert kernels(siblings, x).count("linear") == 2
    assert_close(siblings(x), [x.double() @ weight.T for weight in values])
    gated = graph_of(lambda x: silu(atb.linear(x, a)) * atb.linear(x, c), fast=True)
    assert kernels(gated, x) == ["linear"]
    assert_close(gated(x), silu(x.double() @ values[0].T) * (x.double() @ values[2].T))


def test_experts():
    weight, values = quantized("5 bits, with mins", 3, 80, 64)
    x, experts = on_the_grid(12, 64), torch.arange(24).view(12, 2) % 3
    gate, up = (values[experts] @ x.double()[:, None, :, None]).squeeze(3).chunk(2, 2)
    graph = graph_of(lambda x, experts: atb.grouped_linear(x, weight, experts, swiglu=True), fast=True)
    assert_close(graph(x, experts), silu(gate) * up)


@pytest.mark.parametrize("width", [4, 8])
@pytest.mark.parametrize("shape", [(1, 1), (13, 7), (16, 32), (301, 19)])
def test_codes_are_transposed_and_reordered_in_matrices_of_any_size(width, shape):
    generator, count = torch.Generator().manual_seed(0), 32 // width
    data = torch.randint(-(1 << 31), 1 << 31, shape, generator=generator).int()
    codes = data[..., None] >> torch.arange(0, 32, width) & (1 << width) - 1
    places, rows, deep, wide = (
        torch.randperm(size, generator=generator) for size in (count, shape[0], shape[0] * count, shape[1] * count)
    )
    for found, wanted in (
        (words.from_columns(data, width, deep), codes.transpose(0, 1).flatten(1)[:, deep]),
        (words.from_rows(data, width, places.tolist(), rows), codes[..., places].flatten(1).T[:, rows]),
        (words.reordered(data.view(U8), width, wide), codes.flatten(1)[:, wide]),
    ):
        assert words.unpacked(found, width)[:, : wanted.shape[1]].long().equal(wanted)


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_int4_rounds_as_q4_0_does(dtype):
    weight = (randn(70, 96, seed=0) * torch.logspace(-4, 1, 70)[:, None]).to(dtype)
    weight[3] = 0
    groups = weight.float().view(70, 3, 32)
    scales = (groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8).half().float()
    plain = (groups / scales).nan_to_num(0).round().clamp(-8, 7) * scales
    ours = graph_of(lambda x: atb.linear(x, weight), bits=4)(torch.eye(96)).T.reshape(groups.shape)
    our_errors, plain_errors = ((values - groups).square().sum(2) for values in (ours, plain))
    torch.testing.assert_close(our_errors, plain_errors, rtol=1e-4, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_spoils_its_own_column_only(bad):
    weight = randn(40, 70)
    weight[5, 65] = bad
    result = graph_of(lambda x: atb.linear(x, weight), bits=4, fast=True)(randn(2, 70))
    assert result.isfinite().all(0).tolist() == [column != 5 for column in range(40)]
