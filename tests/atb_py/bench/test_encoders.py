"""The encoder benchmark, against a stand-in for the peers."""

import sys

import pytest
import torch

import atb_py as atb
from atb_py.bench.encoders import bert
from atb_py.bench.encoders.agreement import checked_error
from atb_py.bench.encoders.settings import settings
from atb_py.bench.peers.setting import Setting

WORKER = """
from workers import encoding
encoding.turn = lambda run, calls: run.seconds
def load(threads, inputs, factor, seconds):
    run = lambda: inputs["x"] * float(factor)
    run.seconds = seconds
    return run
encoding.serve(load)
"""


def stand_in(engine, factor, seconds):
    return Setting(engine, f"{factor} in {seconds}", (sys.executable, "-c", WORKER), (str(factor), str(seconds)))


def test_each_engine_has_its_best_right_setting():
    entrants = [stand_in("A", 2, 3), stand_in("A", 2, 2), stand_in("B", 2, 5), stand_in("B", 2.1, 1)]
    row = bert.measure("doubling", lambda x: x * 2, {"x": torch.ones(3)}, "fp32", entrants, 2)
    assert (row.peer, row.theirs.median, list(row.peers)) == ("A 2 in 2", 2, ["A 2 in 2", "B 2 in 5"])
    assert row.left_out == ("doubling: B 2.1 in 1 is off by 5.00%, and fp32 allows 0.01%",)


@pytest.mark.parametrize("wrong", [torch.ones(1), torch.full((3,), torch.nan), -torch.ones(3)])
def test_a_wrong_result_is_refused_at_any_precision(wrong):
    with pytest.raises(atb.AtbError, match="is off by"):
        checked_error("an engine", wrong, torch.ones(3), "int8")


def test_only_converted_models_have_settings(tmp_path):
    (folder := tmp_path / "onnxruntime/converted/all-MiniLM-L6-v2").mkdir(parents=True)
    (folder / "hidden-int8.onnx").touch()
    assert [setting.name for setting in settings(tmp_path, bert.MINILM, "hidden", "int8")] == ["ONNX Runtime int8"]
    assert settings(tmp_path, bert.MINILM, "pooled", "int8") == []
