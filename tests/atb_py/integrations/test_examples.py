"""Runs the demo, and the examples of the integrations."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.filterwarnings("error:atb-py")
@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("accelerate_transformers", "The capital of France is Paris"),
        ("accelerate_diffusers", "stock model: "),
        ("five_operators", "The fused graph agrees"),
        ("torch_ops", "torch.ops.atb_py.pad.default"),
        ("torch_compile", "left to torch: cumprod"),
    ],
)
def test_example(name, pattern, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert pattern in capsys.readouterr().out
