"""Our kernels and torch_npu's operators in one plan."""

import pytest
import torch
from npu_wheel import on_ascend

import atb_py as atb

from simulated import ON_ASCEND
from tiny_models import logits_of, prompts, random_model, small_config

pytestmark = pytest.mark.skipif(not ON_ASCEND, reason="needs the wheel of torch-npu")


@pytest.fixture(autouse=True)
def vendor(monkeypatch):
    with on_ascend(monkeypatch, triton=True) as stand_in:
        yield stand_in


def test_a_hybrid_model_needs_no_reference(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model, [ids] = random_model(small_config("qwen3_5_text", **layers)), prompts(5)
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    llm, truth = atb.LLM(tmp_path, kv_cache_bytes=1 << 18), logits_of(model.float(), ids)
    assert (llm.logits(ids) - truth).norm() < 0.05 * truth.norm()
    plan = llm._stepper.plan()
    assert {"gated_delta_rule", "rope", "npu: paged attention"} <= {launch.kernel for launch in plan.launches}
    assert not plan._program.torch_steps


def test_deepseek_has_no_step_that_waits(tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "num_hidden_layers": 2}
    random_model(small_config("deepseek_v3", **sizes)).bfloat16().save_pretrained(tmp_path)
    plan = atb.LLM(tmp_path, kv_cache_bytes=1 << 19)._stepper.plan()
    assert {"route", "npu: paged attention", "npu: grouped_matmul"} <= {launch.kernel for launch in plan.launches}
    assert all(step.startswith("Reduce") for step in plan._program.torch_steps)  # the sum over experts only enqueues
