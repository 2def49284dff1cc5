"""Planning does work in proportion to the graph, and no recursion. benchmarks/planning.py gives the times."""

import cProfile
import pstats
import runpy
from pathlib import Path

import pytest
import torch

import atb_py as atb

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "planning.py"))


@pytest.mark.parametrize("shape", BENCHMARK["SHAPES"], ids=lambda shape: shape.__name__)
def test_four_times_the_nodes_take_four_times_the_calls(shape):
    def calls(count):
        with cProfile.Profile() as profile:
            BENCHMARK["build_and_plan"](shape, count)
        return pstats.Stats(profile).total_calls

    calls(10)
    assert calls(300) < 4.2 * calls(75)


def test_a_graph_deeper_than_the_recursion_limit():
    builder, add, turn = atb.Builder(), atb.ElewiseParam("elewise_add"), atb.TransposeParam([1, 0])
    total = view = builder.add_input("x")
    for _ in range(1100):
        view = builder.add_node([view], turn).get_output(0)
        total = builder.add_node([total, view], add).get_output(0)
    builder.mark_output(total)
    x = torch.arange(4.0).view(2, 2)
    assert torch.equal(builder.build().forward([x])[0], 551 * x + 550 * x.T)
