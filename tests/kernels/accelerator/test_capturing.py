"""Which plans become device graphs, and the memory that those share."""

import gc

import pytest
import torch

import atb_py as atb
from atb_py.kernels.accelerator.executable import DeviceExecutable
from atb_py.kernels.devices import backend_for

from helpers import assert_close, randn
from simulated import CPU, Stream, simulating

pytestmark = pytest.mark.filterwarnings("ignore:.*Triton is missing")

WEIGHT = randn(8, 16)


@pytest.fixture
def vendor(monkeypatch):
    """As with Triton, which these plans do not need."""
    with simulating(monkeypatch) as vendor:
        backend_for(CPU)._capturer._warns = True
        yield vendor


def bound(function, x):
    replay = atb.graph(function).setup([x]).bind([x])
    replay()
    return replay


def product(x):
    return atb.linear(x, WEIGHT)


def test_the_graphs_of_a_stream_share_one_pool(vendor, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    x = randn(2, 16)
    first, second = bound(product, x), bound(product, randn(4, 16))
    first(), second()
    vendor.stream = Stream()  # whose replays could run beside the other's
    x.copy_(randn(2, 16))
    assert_close(first(), x @ WEIGHT.T)
    pools = [graph.pool() for graph in vendor.graphs]
    assert pools[0] is pools[1] is not pools[2]
    assert [graph.replays for graph in vendor.graphs] == [1, 1, 1]


def test_a_plan_that_cannot_be_captured_says_why_once(vendor):
    x = randn(4, 4)
    with pytest.warns(UserWarning, match="not as one device graph.*(?i:inv)") as warned:
        replays = [bound(torch.linalg.pinv, x) for _ in range(2)]
    x.copy_(2 * torch.eye(4))
    assert_close(replays[0](), torch.eye(4) / 2)
    assert (len(warned), vendor.graphs) == (1, [])


def test_nothing_is_collected_during_a_capture(vendor):
    seen, capturer = [], backend_for(CPU)._capturer
    capturer.repeater(atb.graph(product).setup([randn(2, 16)])._schedule, lambda: seen.append(gc.isenabled()))
    assert (seen, gc.isenabled()) == ([False], True)


def test_a_module_does_not_read_its_weights_back_within_a_callers_capture(vendor, monkeypatch):
    graph, x = atb.graph(torch.nn.Linear(16, 8).requires_grad_(False)), randn(2, 16)
    graph(x)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda _: pytest.fail("it waits for the device"))
    with vendor.runtime.graph(captured := vendor.new_graph()):
        graph(x)
    assert len(captured.runs) == 1


def test_a_failed_capture_says_so_and_the_plan_still_runs(vendor, monkeypatch):
    x, run = randn(2, 16), DeviceExecutable.run

    def failing(*arguments):
        if vendor.capturing:
            raise RuntimeError("operation not permitted")
        run(*arguments)

    monkeypatch.setattr(DeviceExecutable, "run", failing)
    with pytest.warns(UserWarning, match="the capture failed: operation not permitted"):
        replay = bound(product, x)
    x.copy_(randn(2, 16))
    assert_close(replay(), x @ WEIGHT.T)
