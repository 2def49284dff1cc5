"""`atb check`, and all of the CUDA benchmarks but their clock, run on the CPU."""

import itertools
import warnings

import pytest
import torch
from typer.testing import CliRunner

from atb_py.bench import cuda_decode, cuda_operators
from atb_py.bench.timing import timed
from atb_py.bench.workloads import workloads
from atb_py.check import models, run, suite
from atb_py.check.case import Tensors, groups
from atb_py.cli import app
from atb_py.models.generation import buckets

from simulated import CPU

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def report(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "atb-check-cpu.txt"


def check(*arguments):
    return CliRunner().invoke(app, ["check", *arguments])


@pytest.mark.parametrize("group", ["colwise_mul", "replay", "models"])
def test_check_prints_a_table_and_writes_it(group, report):
    result = check("--only", group)
    assert result.exit_code == 0
    assert f"| {group}" in result.stdout
    assert f"torch {torch.__version__}" in result.stdout
    assert all(line in report.read_text() for line in result.stdout.splitlines()[:-1])


@pytest.mark.parametrize(("measure", "cause"), [(lambda _: 3.0, "3 times"), (lambda _: 1 / 0, "ZeroDivisionError")])
def test_check_names_each_failure(monkeypatch, measure, cause):
    monkeypatch.setattr(run, "worst_error", measure)
    result = check("--only", "colwise_mul")
    assert result.exit_code == 1
    assert "FAILED" in result.stdout
    assert f"colwise_mul: 1 x 1 (complex64, dense): {cause}" in result.stdout


def test_check_goes_on_in_new_processes_once_the_device_is_lost(monkeypatch, report):
    """As after a stray access on CUDA, when every call fails, even one that makes a case's tensors."""

    def lost(*_, **__):
        warnings.warn("a last word", stacklevel=1)
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(suite, "groups", lambda: [group for group in groups() if group.name in ("sort", "trig")])
    monkeypatch.setattr(Tensors, "place", lost)
    monkeypatch.setattr(suite, "_touch", lost)
    result = check("--only", "t")
    assert result.exit_code == 1
    assert [line.split("|")[-2].strip() for line in result.stdout.splitlines() if "|" in line][2:] == ["1 FAILED", "ok"]
    assert all(part in report.read_text() for part in ("in lost", "an illegal memory access", "a last word"))


def test_a_wrong_model_fails_the_check(monkeypatch):
    monkeypatch.setattr(buckets._Bucket, "step", lambda bucket, _columns: bucket._replay())
    direct, captured = itertools.islice(models.run_models(CPU), 2)
    assert not direct.problem
    assert captured.error > 10


def test_check_refuses_a_report_that_it_cannot_write(tmp_path):
    result = check("--only", "replay", "--report", str(tmp_path / "no" / "such"))
    assert result.exit_code != 0
    assert "--report: cannot write" in result.output + str(result.exception)


@pytest.fixture
def without_a_gpu(monkeypatch):
    for module in (cuda_decode, cuda_operators):
        monkeypatch.setattr(module, "graphed", lambda function: lambda: timed(function))
        monkeypatch.setattr(module, "BEYOND_CACHES", 1 << 16)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(cuda_decode, "_NEW_TOKENS", 5)


@pytest.mark.usefixtures("without_a_gpu")
def test_the_operator_benchmark():
    workload = next(workload for workload in workloads() if workload.name == "SwiGLU, 1 token")
    row = cuda_operators.measure(CPU, workload, 1, compiled=True)
    assert row.ratio > 0
    assert row.share_of_floor > 0


@pytest.mark.usefixtures("without_a_gpu")
def test_the_decode_benchmark():
    """It raises unless our logits are those of transformers."""
    config = {**cuda_decode.LLAMA_8B, **SMALL, "vocab_size": 100, "num_hidden_layers": 1}
    [row] = cuda_decode.decode_rows(CPU, config, "batch 16", 1)
    assert "static cache" in row.peer
    assert row.ratio > 0
