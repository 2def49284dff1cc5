"""The plan cache."""

import gc
import weakref

import torch

import atb_py as atb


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
