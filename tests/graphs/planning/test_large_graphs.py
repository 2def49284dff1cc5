"""Planning does work in proportion to the graph, and no recursion. benchmarks/planning.py gives the times."""

import cProfile
import pstats
import runpy
from pathlib import Path

import pytest
import torch

import atb_py as atb

from helpers import assert_close, randn

BENCHMARK = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "planning.py"))
WEIGHT = torch.eye(8).roll(1, 0)


def layers(x, nodes):
    for _ in range(nodes // 4):
        x = atb.rms_norm(x + torch.nn.functional.linear(x, WEIGHT) * 0.0)
    return x


def fan_out(x, nodes):
    branches = [x @ (x.T * 0.0 + (i + 1) / nodes) for i in range(nodes // 6)]
    return sum(branches) * 0.0 + x


def heads_first(x, nodes):
    x = x.view(1, 2, 2, 16)
    for _ in range(nodes // 6):
        x = (atb.rms_norm(x).transpose(1, 2) + atb.rms_norm(x * 2).transpose(1, 2)).transpose(1, 2)
    return x.reshape(8, 8)


def growth(plan):
    """In Python's calls, which unlike time are the same on every run, for four times the nodes."""

    def calls(count):
        with cProfile.Profile() as profile:
            plan(count)
        return pstats.Stats(profile).total_calls

    calls(12)
    return calls(480) / calls(120)


@pytest.mark.parametrize("shape", BENCHMARK["SHAPES"], ids=lambda shape: shape.__name__)
def test_building_grows_as_the_graph_does(shape):
    assert growth(lambda count: BENCHMARK["build_and_plan"](shape, count)) < 4.2


@pytest.mark.parametrize("function", [layers, fan_out, heads_first])
def test_tracing_and_fusing_grow_as_the_graph_does(function):
    assert growth(lambda count: atb.graph(function).setup([atb.TensorSpec([8, 8], "float32"), count])) < 4.2


def test_a_graph_of_ten_thousand_nodes():
    x = randn(8, 8)
    assert_close(atb.graph(layers)(x, 10_000), torch.nn.functional.rms_norm(x.double(), [8]))


def test_a_graph_deeper_than_the_recursion_limit():
    builder, add, turn = atb.Builder(), atb.ElewiseParam("elewise_add"), atb.TransposeParam([1, 0])
    total = view = builder.add_input("x")
    for _ in range(1100):
        view = builder.add_node([view], turn).get_output(0)
        total = builder.add_node([total, view], add).get_output(0)
    builder.mark_output(total)
    x = torch.arange(4.0).view(2, 2)
    assert torch.equal(builder.build().forward([x])[0], 551 * x + 550 * x.T)
