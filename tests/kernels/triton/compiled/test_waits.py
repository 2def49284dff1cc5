"""A decode step, from token ids to sampled ids, is one device graph, and the host waits only for its result."""

import gc
import json
import weakref

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from waits import Waits

import atb_py as atb
from atb_py.check.models import SIZES, random_weights
from atb_py.kernels.accelerator.backend import AcceleratorBackend
from atb_py.kernels.accelerator.launching import KernelLaunch
from atb_py.models.families.choosing import WRITTEN

from simulated import ON_ASCEND

pytestmark = [
    pytest.mark.filterwarnings("error:atb-py"),
    pytest.mark.skipif(ON_ASCEND, reason="its steps need torch_npu, and test_npu_operators.py has them"),
]

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def save(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(random_weights(config), folder / "model.safetensors")


@pytest.fixture
def waits_in_a_step(vendor, monkeypatch, tmp_path):
    """Kernels never wait, so they are left out, and every token is 0."""
    monkeypatch.setattr(KernelLaunch, "__call__", lambda *_: None)
    monkeypatch.setattr(torch, "empty", torch.zeros)

    def count(family, sampling, **options):
        save(tmp_path, {"model_type": family, **SIZES, **EXPERTS, "num_hidden_layers": 1})
        llm = atb.LLM(tmp_path, dtype="bfloat16", **options)
        requests = llm._requests([[1, 2], [3], [4]], {"max_new_tokens": 9, **sampling})
        with llm._turns.running(requests):
            llm._turns.wait(requests[0], lambda: requests[0].has_generated(2))
            with Waits() as waits:
                llm._turns.wait(requests[0], lambda: requests[0].has_generated(3))
        assert [graph.replays for graph in vendor.graphs] == [1]
        return waits.seen

    return count


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("family", WRITTEN)
def test_the_host_waits_once_for_the_tokens(waits_in_a_step, family, quantize):
    assert waits_in_a_step(family, {"top_k": 5, "top_p": 0.9, "min_p": 0.1}, quantize=quantize) == {"tolist": 1}


def test_the_pool_is_sized_from_what_the_weights_leave(vendor, monkeypatch, tmp_path):
    """The device has a gibibyte until a plan is made, which is what brings the weights there."""
    config, free, prepare = {"model_type": "llama", **SIZES}, [1 << 30], AcceleratorBackend.prepare
    save(tmp_path, config)
    monkeypatch.setattr(vendor.runtime, "mem_get_info", lambda _: (free[-1], free[0]))
    monkeypatch.setattr(AcceleratorBackend, "prepare", lambda *arguments: free.append(1 << 20) or prepare(*arguments))
    assert atb.LLM(tmp_path)._pool.size == 1 << 19
    with pytest.raises(atb.AtbError, match=f"kv_cache_bytes: .* to {1 << 20}"):
        atb.LLM(tmp_path, kv_cache_bytes=1 << 21)


def test_logprobs_wait_for_the_logits_too(waits_in_a_step):
    assert waits_in_a_step("llama", {"logprobs": 1}) == {"tolist": 1, "cpu": 1, "numpy": 1}


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("family", WRITTEN)
def test_collectives_are_captured_and_add_no_wait(waits_in_a_step, family, quantize):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        assert waits_in_a_step(family, {}, quantize=quantize, tensor_parallel=2) == {"tolist": 1}
    finally:
        dist.destroy_process_group()


def test_dropping_an_llm_frees_the_devices_memory_at_once(vendor, monkeypatch, tmp_path):
    monkeypatch.setattr(KernelLaunch, "__call__", lambda *_: None)
    monkeypatch.setattr(torch, "empty", torch.zeros)
    save(tmp_path, {"model_type": "llama", **SIZES})
    llm = atb.LLM(tmp_path, quantize="int8")
    llm.generate([[1, 2, 3]], max_new_tokens=3)
    llm.decoder._weight_bytes = 1 << 30  # a model that is worth a collection
    held = [*map(weakref.ref, [*llm._stepper.plan()._schedule.constants, llm._pool._buffer, vendor.graphs.pop()])]
    gc.disable()
    try:
        del llm
        assert all(part() is None for part in held)
    finally:
        gc.enable()
