"""The plan cache."""

import gc
import weakref

import numpy as np
import pytest
import torch

import atb_py as atb

from helpers import assert_close, randn


def test_old_plans_are_dropped_and_made_again_when_needed():
    graph, alive = atb.graph(lambda x: x + 1), weakref.WeakSet()
    kept = graph.setup([torch.ones(1)])
    for size in [*range(1, 300), 1]:
        x = torch.ones(size)
        assert graph(x).sum() == 2 * size
        alive.add(graph._plans.get(*graph._arguments([x])))
    assert len(alive) == 256
    assert kept.execute([torch.ones(1)])[0].item() == 2


def test_planning_leaves_the_collector_on():
    """It belongs to the whole process, whose other threads go on making garbage."""
    seen = []
    graph = atb.graph(lambda x: seen.append(gc.isenabled()) or x + 1)
    graph(torch.ones(1))
    graph.setup([torch.ones(2)])
    assert seen == [True, True]


def test_planning_does_not_undo_a_users_choice_about_the_collector():
    try:
        atb.graph(lambda x: gc.disable() or x + 1)(torch.ones(1))
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_plans_go_with_their_graph_and_wait_for_no_collection():
    graph, x = atb.graph(lambda x: x + 1), torch.ones(1)
    plan = weakref.ref(graph._plans.get(*graph._arguments([x])))
    assert plan()
    del graph
    assert not plan()


@pytest.mark.parametrize("kind", [float, np.float64])
def test_minus_zero_has_a_plan_of_its_own(kind):
    graph, x = atb.graph(lambda x, by: x / by["divisor"]), torch.tensor([1.0, -2.0])
    for divisor in (0.0, -0.0, 0.0):
        assert torch.equal(graph(x, {"divisor": kind(divisor)}), x / divisor)


def test_minus_zero_has_a_plan_of_its_own_under_torch_compile():
    fast, x = torch.compile(lambda x, divisor: (x + 1) / divisor, backend="atb"), torch.tensor([1.0, -2.0])
    for divisor in (2.0, 3.0, 0.0, -0.0):  # Dynamo hands a number over once it has seen it vary
        assert_close(fast(x, divisor), (x.double() + 1) / divisor)


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_an_attribute_in_a_tensor_is_read_at_every_call(make):
    x, eps = randn(2, 4), make(1.0)
    for _ in range(2):
        assert_close(atb.rms_norm(x, eps=eps), torch.nn.functional.rms_norm(x.double(), [4], eps=float(eps)))
        eps *= 100
