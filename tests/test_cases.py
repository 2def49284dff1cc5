"""Runs the shipped case list: here on the default instruction set, and in a process each on the others."""

import os
import subprocess
import sys

import pytest
import torch

from atb_py.check.case import LAYOUTS, Tensors, groups
from atb_py.check.compare import error, worst_error
from atb_py.kernels.cpu import isa


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("group", "dtype"),
    [pytest.param(group, dtype, id=f"{group.name}-{dtype}") for group in groups() for dtype in group.dtypes],
)
def test_case_list(group, dtype, layout):
    errors = {case.name: worst_error(case) for case in group.make(Tensors(dtype, torch.device("cpu"), layout))}
    assert errors
    assert {name: share for name, share in errors.items() if share > 1} == {}


def other_libraries():
    """The best processor of each library but the best. The processors of one library differ only in their products."""
    return list({processor.library: processor.name for processor in reversed(isa.available())}.values())[:-1]


@pytest.mark.parametrize("name", other_libraries())
def test_other_instruction_set(name):
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_case_list"]
    run = subprocess.run(command, env={**os.environ, "ATB_CPU_ISA": name}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize("wrong", [1.001, float("nan"), float("inf")])
def test_the_comparison_can_fail(wrong):
    assert error(torch.tensor([wrong]), torch.ones(1, dtype=torch.float64)) > 1
    assert error(torch.ones(1), torch.tensor([wrong], dtype=torch.float64)) > 1
