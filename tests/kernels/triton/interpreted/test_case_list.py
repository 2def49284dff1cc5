"""The shipped case list, through the real backend and tiling."""

from atb_py.check.run import run_group, run_replay

from helpers import every_group
from simulated import CPU, ON_ASCEND


@every_group
def test_case_list(group):
    """The interpreter is slow, so each case runs in one dtype and layout, and in others for the other platform."""
    outcomes = list(run_group(group, CPU, turn=7 if ON_ASCEND else 2))
    assert outcomes
    problems = [f"{outcome.case}: {outcome.problem}" for outcome in outcomes if outcome.problem]
    assert not problems, "\n".join(problems)


def test_replay(vendor):
    [outcome] = run_replay(CPU)
    assert not outcome.problem
    assert [graph.replays for graph in vendor.graphs] == [3]
