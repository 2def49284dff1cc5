"""The Triton kernel that `atb new-op` writes, through the real backend."""

import torch

import atb_py as atb
from atb_py.check.case import groups
from atb_py.check.run import run_group

from extending import new_op_installed
from helpers import kernels
from simulated import CPU


def test_it_fuses_and_meets_its_cases(monkeypatch, tmp_path):
    with new_op_installed(monkeypatch, tmp_path, "my_gate"):
        assert kernels(atb.graph(lambda x, y: x * y.sigmoid()), torch.ones(3), torch.ones(3)) == ["my_gate"]
        theirs = [group for group in groups() if group.name.startswith("my_gate.")]
        assert {outcome.problem for group in theirs for outcome in run_group(group, CPU, turn=0)} == {""}
