"""Every weight format, on every processor that this machine can act as and on the plain twins, against float64."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn.functional import silu

import atb_py as atb
from atb_py.check.case import Tensors, groups
from atb_py.check.compare import worst_error
from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.passes import Options
from atb_py.kernels.cpu.backend import CpuBackend
from atb_py.kernels.devices import backend_for
from atb_py.kernels.packing import Wishes
from atb_py.tiling.processors import Dot

from helpers import as_new_graph, assert_close, bits, block_counts, ints, on_processor, randn
from processor_cases import (
    MODES,
    PROCESSOR_NAMES,
    activations_on_the_grid,
    direct_launches,
    every_processor_group,
    weights_on_the_grid,
)

every_mode = pytest.mark.parametrize(("dtype", "wishes"), MODES.values(), ids=MODES)


@pytest.fixture(scope="module", autouse=True, params=PROCESSOR_NAMES)
def processor(request):
    with on_processor(request.param) as backend:
        yield backend.processor


def graph_of(function, wishes):
    return FunctionGraph(function, Options(weights=wishes))


@every_mode
@pytest.mark.parametrize(("columns", "depth"), [(33, 1), (200, 75), (70, 2100)])
def test_against_float64_with_the_same_bits_in_any_batch(dtype, wishes, columns, depth):
    """The counts of rows reach every tile, with and without unpacking first."""
    weight, x = weights_on_the_grid(columns, depth).to(dtype), activations_on_the_grid(70, depth)
    graph = graph_of(lambda x: atb.linear(x, weight), wishes)
    whole = graph(x)
    assert_close(whole, x.double() @ weight.double().T)
    x = randn(70, depth, seed=2)
    whole = graph(x)
    for rows in [*range(1, 14), 16, 17, 32, 33, 49]:
        assert bits(graph(x[-rows:])) == bits(whole[-rows:]), rows


@every_mode
def test_rounding_costs_what_its_bits_predict(processor, dtype, wishes):
    weight, x = (randn(96, 512, seed=0) / 22).to(dtype), randn(20, 512, seed=1)
    truth = x.double() @ weight.double().T
    error = (graph_of(lambda x: atb.linear(x, weight), wishes)(x) - truth).norm() / truth.norm()
    rounds_x = wishes.fast and Dot.BFLOAT16 in processor.dots
    least, most = (4e-3, 9e-3) if wishes.bits else (1e-3, 2e-3) if rounds_x else (0, 1e-6)
    assert least < error < most


@every_mode
@pytest.mark.parametrize("rows", [1, 5])
def test_any_number_of_cores_gives_the_same_bits(dtype, wishes, rows):
    """Many cores split the reduction by slabs, and a small cache takes the activations a slab at a time."""
    weight, bias = weights_on_the_grid(160, 4200).to(dtype), randn(160)
    x, residual = activations_on_the_grid(rows, 4200), randn(rows, 80)
    gate, up = (x.double() @ weight.double().T + bias).chunk(2, 1)
    results, split = [], []
    for cores, local_bytes in [(1, 1 << 20), (2, 32 << 10), (8, 1 << 20)]:
        platform = replace(backend_for(x.device).platform(), cores=cores, local_bytes=local_bytes)
        with mock.patch.object(CpuBackend, "platform", return_value=platform):
            graph = graph_of(lambda x, residual: atb.swiglu(atb.linear(x, weight, bias)) + residual, wishes)
            assert_close(graph(x, residual), silu(gate) * up + residual)
            results += bits(graph(randn(rows, 4200, seed=3), residual))
            [launch] = graph.setup([x, residual]).launches
            split.append(block_counts(launch)[1] > 0)
    assert len(set(results)) == 1
    assert (split[0], split[-1]) == (False, True)


@every_mode
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_only(dtype, wishes, bad):
    weight, x = randn(40, 100, dtype=dtype), randn(3, 100)
    x[1, 70] = bad
    assert graph_of(lambda x: atb.linear(x, weight), wishes)(x).isfinite().sum(1).tolist() == [40, 0, 40]


@pytest.mark.parametrize("rows", [1, 4, 40])
def test_12_bits_give_the_bits_of_16(processor, rows):
    """With outliers and zeros, which escape, at the ends of panels and slabs too."""
    if processor.lanes < 16:
        pytest.skip("this processor keeps 16 bits")
    weight = randn(130, 2060, seed=0) * torch.where(randn(130, 2060, seed=1) > 3.4, 1e9, 1.0)
    weight[::31, [0, 1023, 1024, -1]] = 0
    weight, x = weight.bfloat16(), randn(rows, 2060)
    for fast in (False, True):
        small, plain = (graph_of(lambda x: atb.linear(x, weight), Wishes(fast=fast, compress=c)) for c in (True, False))
        assert bits(small(x)) == bits(plain(x))


@pytest.mark.parametrize("name", ["linear", "int8_linear", "grouped_linear", "paged_attention", "rope_matrix"])
def test_cases_in_bfloat16(name):
    [group] = [group for group in groups() if group.name == name]
    cases = map(as_new_graph, group.make(Tensors(torch.bfloat16, torch.device("cpu"))))
    assert [case.name for case in cases if worst_error(case) > 1] == []


@every_processor_group
def test_the_cases_of_processors(group):
    cases = group.make(Tensors(group.dtypes[0], torch.device("cpu")))
    assert [case.name for case in cases if worst_error(case) > 1] == []


def test_the_kernels_that_no_case_launches():
    assert [name for name, result, truth in direct_launches() if not result.equal(truth)] == []


def test_a_panel_ends_where_its_steps_do():
    """A matrix unit reads 32 values at once. Here the next panel follows sooner, and its NaNs must not be met."""
    weight, x = randn(64, 40, dtype=torch.bfloat16), randn(5, 40, dtype=torch.bfloat16)
    weight[32:] = torch.nan
    assert_close(atb.graph(lambda x: atb.linear(x, weight))(x)[:, :32], x.double() @ weight[:32].double().T)


def test_torch_may_use_the_matrix_unit_in_between():
    weight, x = randn(64, 96, dtype=torch.bfloat16), randn(7, 96, dtype=torch.bfloat16)
    graph, other = atb.graph(lambda x: atb.linear(x, weight)), randn(200, 200, dtype=torch.bfloat16)
    first = graph(x)
    other @ other
    assert bits(graph(x)) == bits(first)


def test_fast_attention_has_the_same_bits_wherever_its_window_begins():
    q, (k, v) = randn(150, 2, 64, seed=0), randn(2, 10, 16, 1, 64, dtype=torch.bfloat16, seed=1)
    table = torch.arange(10)[None]

    def attend(q, lengths, starts):
        return atb.paged_attention(q, k, v, table, lengths, query_start_loc=starts, window=45)

    graph = graph_of(attend, Wishes(fast=True))
    whole = graph(q, ints([150]), ints([0, 150]))
    for first, end in [(60, 61), (77, 100), (149, 150)]:
        assert bits(graph(q[first:end], ints([end]), ints([0, end - first]))) == bits(whole[first:end])
