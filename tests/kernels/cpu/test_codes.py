"""Quantized weights, on every processor that this machine can act as, against float64."""

import itertools

import pytest
import torch
from torch.nn.functional import silu

import atb_py as atb
from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.ir.constants import CodedConstant
from atb_py.graphs.passes import Options
from atb_py.kernels.coded import E4M3_NUMBERS, INT8_NUMBERS, Coded, Codes, Coding
from atb_py.kernels.cpu import isa
from atb_py.kernels.packing import Wishes
from atb_py.models.checkpoints.schemes import words
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.factors import Factor, Factors

from helpers import assert_close, bits, kernels, on_processor, randn

F32, F16, BF16, I8, U8 = torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.uint8
TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# The numbers, and the dtype and the span of each factor.
KINDS = {
    "2 bits, with mins in two levels": (range(4), (F16, 256), (U8, 16), (F16, 256), (U8, 16)),
    "3 bits": (range(-4, 4), (F16, 256), (I8, 16)),
    "4 bits": (range(-8, 8), (F16, 32)),
    "4 bits, with zero points": (range(16), (BF16, 96), None, None, (U8, 96)),
    "4 bits, in half groups": (range(-8, 8), (F32, 16)),
    "5 bits, with mins": (range(32), (F16, 32), None, (F16, 32)),
    "6 bits": (range(-32, 32), (F16, 256), (I8, 16)),
    "8 bits, with zero points": (range(256), (F16, 128), None, None, (U8, 128)),
    "int8, by rows": (INT8_NUMBERS, (F32, 4096)),
    "a table": (TABLE, (F16, 32)),
    "a small table": ((0, 1, 2, 3, 4, 6, 8, 15, 0, -1, -2, -3, -4, -6, -8, -16), (BF16, 32)),
    "e4m3": (E4M3_NUMBERS, (F32, 128)),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module", autouse=True, params=[*(p.name for p in isa.available()), "plain-amx"])
def _processor(request):
    with on_processor(request.param):
        yield


def quantized(kind, *shape, seed=0):
    """A constant, and its values in float64. Its codes lie in blocks of 8 with a spare byte, their bits shuffled."""
    generator = torch.Generator().manual_seed(seed)
    numbers, *levels = KINDS[kind]
    *rows, depth = shape
    width, numbers = len(numbers).bit_length() - 1, tuple(numbers)
    codes = torch.randint(len(numbers), (*rows, -(-depth // 8) * 8), generator=generator)
    codes -= torch.tensor(numbers).isnan()[codes].long()
    places = torch.randperm(8 * width + 8, generator=torch.Generator().manual_seed(1))[: 8 * width].view(8, width)
    flags = torch.ones(*rows, codes.shape[-1] // 8, 8 * width + 8, dtype=torch.long)
    flags[..., places] = codes.unflatten(-1, (-1, 8))[..., None] >> torch.arange(width) & 1
    data = (flags.unflatten(-1, (-1, 8)) << torch.arange(8)).sum(-1).flatten(-2).byte()

    def factor(dtype, span):
        size = (*rows, -(-depth // span))
        if dtype.is_floating_point:
            return (torch.randn(size, generator=generator) / max(map(abs, numbers[:120])) / 64).to(dtype)
        return torch.randint(-8 if dtype == I8 else 0, min(len(numbers), 200), size, generator=generator).to(dtype)

    tensors = [level and factor(*level) for level in levels]
    scales, fine, mins, fine_mins = (
        None if level is None else tensor.double().repeat_interleave(level[1], -1)[..., :depth]
        for tensor, level, _ in itertools.zip_longest(tensors, levels, range(4))
    )
    scales = scales * (1 if fine is None else fine)
    offsets = (0 if mins is None else mins) if fine_mins is None else (scales if mins is None else mins) * fine_mins
    values = scales * torch.tensor(numbers).double()[codes[..., :depth]] - offsets

    factors = Factors(*(Factor(DType.of(level[0]), level[1]) if level else Factor() for level in levels))
    coding = Coding(Codes(tuple(map(tuple, places.tolist())), width + 1, numbers), factors)
    return CodedConstant(TensorSpec(shape, F32), coding, lambda: Coded(coding, depth, data, *tensors)), values


def on_the_grid(rows, depth):
    """Activations that int8 holds exactly: whole numbers of a unit, with 127 of them in each group."""
    counts = torch.randint(-127, 128, (rows, depth), generator=torch.Generator().manual_seed(2))
    counts[:, ::32] = torch.where(counts[:, ::32] < 0, -127, 127)
    return counts / 128


def graph_of(function, **wishes):
    return FunctionGraph(function, Options(weights=Wishes(**wishes)))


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
