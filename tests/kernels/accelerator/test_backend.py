"""What an accelerator's backend does where there is no Triton, or no device."""

import importlib.util

import pytest
import torch

import atb_py as atb
from atb_py.check.run import run_replay
from atb_py.kernels.accelerator.vendor import Cuda
from atb_py.kernels.devices import find_device

from helpers import kernels, randn, refused
from simulated import CPU, simulating


@pytest.fixture
def vendor(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "triton" and find_spec(name, *rest))
    with simulating(monkeypatch) as vendor:
        yield vendor


def test_without_triton_references_run_with_one_warning(vendor):
    weight, graph = randn(8, 16), atb.graph(lambda x: atb.linear(atb.rms_norm(x), weight))
    with pytest.warns(UserWarning, match="Triton is missing") as warned:
        found = kernels(graph, randn(2, 16)), list(run_replay(CPU))
    assert len(warned) == 1
    assert found[0] == ["torch: RmsNorm", "torch: matmul"]
    assert not found[1][0].problem
    assert not vendor.graphs


@pytest.mark.filterwarnings("ignore:atb-py")
def test_planning_within_a_capture_is_refused(vendor):
    with vendor.runtime.graph(vendor.new_graph()), refused("first make the call once outside"):
        atb.rms_norm(randn(2, 16))


@pytest.mark.skipif(bool(importlib.util.find_spec("torch_npu")), reason="torch_npu is installed")
def test_a_missing_torch_npu_names_its_extra():
    with refused("`npu` extra"):
        find_device("npu")


def test_cuda_asks_for_a_wide_product_as_torch_declares_it():
    """There is no CPU kernel for it, but the meta one checks the arguments."""
    x, weight, out = (torch.empty(2, *shape, device="meta") for shape in ((3, 8), (5, 8), (3, 5)))
    Cuda().matmul(x.bfloat16(), weight.bfloat16(), None, out)
    assert (out.shape, out.dtype, out._version) == ((2, 3, 5), torch.float32, 1)
