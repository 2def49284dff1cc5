"""The experts of traced families: their launches, and quantized files of them."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import atb_py as atb
from atb_py.models.families.traced.experts import experts

from helpers import refused
from quantized_folders import compressed, fp8_blocks, random_words, save_mxfp4, save_quantized
from tiny_models import logits_of, random_model, small_config

pytestmark = pytest.mark.filterwarnings("error:.*widened")

PROMPT = list(range(3, 40, 2))
FIRST = "model.layers.0.mlp.experts.gate_up_proj"


def assert_same_logits(folder, model):
    llm, theirs = atb.LLM(folder, dtype="float32", precision="exact"), logits_of(model, PROMPT)
    assert_close(llm.logits(PROMPT), theirs, rtol=0, atol=2e-4 * theirs.abs().max().item())
    return llm


def test_gpt_oss_in_mxfp4_stays_in_4_bits_and_its_mixture_takes_five_launches(tmp_path):
    llm = assert_same_logits(tmp_path, save_mxfp4(tmp_path))
    plan = llm.decoder.step.setup([llm._example_batch(1), llm._pool.memory])
    assert " ".join(x.kernel for x in plan.launches).count("norm linear route linear linear weighted_sum") == 2
    formats = [task.format.name for task in plan._schedule.tasks if getattr(task, "experts", None) and task.bias]
    assert formats == ["SMALL_TABLE4"] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {f"{FIRST}_blocks": t[f"{FIRST}_blocks"].flatten(2)}, "gate_up_proj_blocks: expected shape"),
        (lambda t: t | {f"{FIRST}_scales": t[f"{FIRST}_scales"][1:]}, "gate_up_proj_scales: expected shape"),
        (lambda t: {name: x for name, x in t.items() if name != f"{FIRST}_scales"}, "no tensor gate_up_proj_scales"),
    ],
)
def test_broken_mxfp4_is_refused(tmp_path, change, message):
    save_mxfp4(tmp_path, change)
    with refused(message):
        atb.LLM(tmp_path)


SCHEMES = {
    "FP8": ({"quant_method": "fp8", "weight_block_size": [32, 32]}, fp8_blocks),
    "AWQ": random_words("awq", 4, 32),
    "GPTQ": random_words("gptq", 4, 32),
    "W4A16": compressed("pack-quantized", num_bits=4, strategy="group", group_size=32),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantized_experts_and_shared_experts(tmp_path, scheme):
    config = small_config("glm4_moe", num_hidden_layers=2, moe_intermediate_size=32)
    random_model(config).save_pretrained(tmp_path / "source")
    assert_same_logits(tmp_path, save_quantized(tmp_path / "source", tmp_path, *SCHEMES[scheme]))


def test_experts_with_a_norm_of_their_own():
    from transformers.models.muse_spark.modeling_muse_spark import MuseSparkExperts

    torch.manual_seed(0)
    config = small_config("muse_spark_text", moe_hidden_size=64, experts_implementation="eager")
    module = MuseSparkExperts(config).requires_grad_(False)
    for weight in module.parameters():
        weight.normal_(std=0.2)
    inputs = torch.randn(5, 64), torch.rand(5, 8).topk(2).indices, torch.rand(5, 2)
    assert_close(atb.graph(partial(experts, module), strict=True)(*inputs), module(*inputs), rtol=1e-4, atol=1e-4)
