"""The benchmarks' bookkeeping. Speed itself is never asserted."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import atb_py as atb
from atb_py.bench import operators
from atb_py.bench.timing import Figure, best, interleave, paired
from atb_py.bench.workloads import workloads
from atb_py.cli import app


def test_contenders_take_turns():
    turns = []

    def trial(name, times):
        return lambda: turns.append(name) or times.pop()

    figures = interleave({"a": trial("a", [1.0, 2.0, 9.0]), "b": trial("b", [4.0] * 3)}, 3)
    assert turns == ["a", "b"] * 3
    assert figures == {"a": Figure(2.0, 2.0), "b": Figure(4.0, 0.0)}


def test_ratios_are_taken_within_a_round():
    """The machine slows threefold between the second round's two turns, which would decide a ratio of medians."""
    quick, slow = Figure.of([1, 3, 3]), Figure.of([2, 2, 6])
    assert paired(slow, quick).median == 2
    assert best({"slow": slow, "quick": quick}) == "quick"


def test_json_gives_the_ratio():
    run = CliRunner().invoke(app, ["bench", "ops", "--only", "1 token$", "--rounds", "1", "--no-compile", "--json"])
    rows = json.loads(run.stdout)["rows"]
    assert [row["name"] for row in rows] == ["add + RmsNorm, 1 token", "Rope, 1 token", "SwiGLU, 1 token"]
    for row in rows:
        assert row["ratio"] == row["theirs"]["median"] / row["ours"]["median"]


@pytest.mark.parametrize("wrong", [lambda x, out=None: atb.swiglu(x) * 1.05, lambda x, out=None: atb.swiglu(x)[:, 1:]])
def test_a_wrong_result_is_not_timed(wrong):
    workload = next(workload for workload in workloads() if workload.name == "SwiGLU, 1 token")
    with pytest.raises(atb.AtbError, match="their time means nothing"):
        operators.measure(replace(workload, ours=wrong), 1, compiled=False)
