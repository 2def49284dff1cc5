"""The families whose layers keep a state, against transformers, on small random models."""

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

from atb_py.models.families.choosing import define
from atb_py.models.families.traced.copies import is_copy

from helpers import refused
from tiny_models import assert_matches, loaded, logits_of, prompts, random_model, small_config

UNEVEN = {"linear_key_head_dim": 12, "linear_value_head_dim": 20, "linear_conv_kernel_dim": 3}
MODELS = {
    "qwen3_5 with a vision tower": ("qwen3_5", {"text_config": UNEVEN}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}),
    "qwen3_next": ("qwen3_next", {**UNEVEN, "hidden_act": "gelu"}),
    "olmo_hybrid": ("olmo_hybrid", {"linear_allow_neg_eigval": True}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention", "conv", "conv"], "conv_bias": True}),
}


def remembering(config):
    """At the decay that transformers starts from, a head forgets so fast that a lost state would hardly show."""
    model = random_model(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-5, 0, len(weight)))
    return model


@pytest.mark.parametrize(("family", "options"), MODELS.values(), ids=MODELS)
def test_it_matches_transformers(tmp_path, family, options):
    model = remembering(small_config(family, **options))
    assert_matches(loaded(model, tmp_path), model)


def test_it_runs_quantized(tmp_path):
    model, [ids] = remembering(small_config("qwen3_5_text")), prompts(20)
    truth = logits_of(model, ids)
    assert 0 < (loaded(model, tmp_path, quantize="int8").logits(ids) - truth).norm() < 0.1 * truth.norm()


def test_a_copy_that_calls_another_helper_is_no_copy(monkeypatch):
    forwards = modeling_qwen3_5_moe.Qwen3_5MoeGatedDeltaNet.forward, modeling_qwen3_5.Qwen3_5GatedDeltaNet.forward
    assert is_copy(*forwards)
    monkeypatch.setattr(modeling_qwen3_5_moe.l2norm, "__code__", (lambda x, dim=-1, eps=1e-6: x).__code__)
    assert not is_copy(*forwards)


def test_a_state_of_another_kind_is_refused():
    with refused("keeps a state"):
        define(small_config("mamba2", num_heads=8, n_groups=2).to_dict(), "config.json")
