import torch
from torch.profiler import profile

import atb_py as atb

from helpers import ints, randn, refused


def test_the_profiler_sees_each_launch_and_the_result_is_the_same():
    weight, x = randn(8, 8), randn(3, 8)
    graph = atb.graph(lambda x: atb.softmax(atb.linear(atb.linear(x, weight), weight)))
    expected = graph(x)
    with profile() as profiler:
        result = graph(x)
    events = [(event.name, event.cpu_parent.name) for event in profiler.events() if event.name.startswith("atb::")]
    assert events == [(f"atb::{launch.kernel}", launch.node) for launch in graph.setup([x]).launches]
    assert len(events) == 3
    assert torch.equal(result, expected)


def test_indices_are_still_checked_under_the_profiler():
    with profile(), refused("got 7"):
        atb.gather(randn(3, 8), ints([7]))
