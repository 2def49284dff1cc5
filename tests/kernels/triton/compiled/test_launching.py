"""A prepared launch hands the driver just what Triton's own would."""

import pytest
import stand_in_driver
import torch
from triton.runtime.jit import JITFunction

import atb_py as atb

from helpers import randn
from simulated import ON_ASCEND

pytestmark = pytest.mark.skipif(ON_ASCEND, reason="needs upstream Triton")


@pytest.fixture
def launched(monkeypatch):
    """Takes a function, and gives its launches and how many of them Triton had to look up."""
    seen, looked_up, run = [], [], JITFunction.run

    def note(kernel, grid, arguments):
        seen.append((kernel, grid, [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in arguments]))

    def launches(function):
        seen.clear(), looked_up.clear()
        function()
        return list(seen), len(looked_up)

    stand_in_driver.install(monkeypatch, note)
    monkeypatch.setattr(JITFunction, "run", lambda *args, **kwargs: looked_up.append(1) or run(*args, **kwargs))
    return launches


def test_a_launch_with_no_blocks_runs_no_program(launched):
    """One of attention's would take itself for the first block."""
    q = randn(0, 2, 3, 16)
    assert launched(lambda: atb.attention(q, q, q))[0] == []


def test_each_variant_is_looked_up_once(launched):
    gamma, memory, out = randn(64), randn(1 + 300 * 64), randn(300, 64)
    graph = atb.graph(lambda x: atb.softmax(atb.rms_norm(x, gamma)))
    graph.setup([out[:7]])  # so that one program serves all the sizes below
    plan = graph.setup([out])
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8)

    def run(start):
        return launched(
            lambda: plan.execute([memory[start:][: out.numel()].view_as(out)], out=[out], workspace=workspace)
        )

    (aligned, first), (shifted, second) = run(0), run(1)
    assert (first, len(aligned)) == (2, 2)
    assert second == 1  # the norm, as only its pointer is less aligned
    assert shifted[0][0] != aligned[0][0]
    assert [run(0), run(1)] == [(aligned, 0), (shifted, 0)]
    other, lookups = launched(lambda: graph(out[:99]))
    assert ([kernel for kernel, *_ in other], lookups) == ([kernel for kernel, *_ in aligned], 0)
