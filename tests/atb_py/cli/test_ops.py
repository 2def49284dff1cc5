"""`atb ops`, and the operator reference that it generates."""

import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from atb_py.check import manual, support
from atb_py.cli import app


@pytest.fixture(scope="module")
def entries():
    return support.catalogue()


def test_the_table():
    result = CliRunner().invoke(app, ["ops"], env={"COLUMNS": "120"})
    assert result.exit_code == 0
    rows = {name: ways for name, *ways in (re.split(r"\s\s+", line.strip()) for line in result.output.splitlines())}
    assert rows["Pad"] == ["kernel"] * 3
    assert rows["Split"] == ["composed"] * 3
    assert rows["AllReduce"] == ["torch"] * 3
    assert rows["Linear"] == rows["Cumsum"] == rows["RingMLA"] == ["kernel", "torch", "torch"]
    assert rows["Activation"] == ["kernel, composed"] * 3
    assert rows["LinearSparse"] == ["not supported"] * 3


def test_every_param_has_a_case(entries):
    assert [entry.name for entry in entries if not entry.ways("cpu")] == []


def test_on_a_cpu_only_the_collectives_run_in_torch(entries):
    in_torch = [entry for entry in entries if "torch" in entry.ways("cpu")]
    assert in_torch == [entry for entry in entries if "hccl_comm" in entry.param.model_fields]


def test_the_reference_is_current(entries):
    page = Path(__file__).parents[3] / "docs" / "operators.md"
    assert page.read_text("utf-8") == manual.markdown(entries), "run: atb ops --markdown > docs/operators.md"
