"""The families that are traced from transformers, against transformers, on small random models."""

import pytest

from tiny_models import assert_matches, loaded, random_model, small_config

ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
SHORTER = {"factor": 8.0, "original_max_position_embeddings": 16}
GEMMA_4 = {**ALTERNATING, "num_kv_shared_layers": 2, "final_logit_softcapping": 3.0}


def rope(rope_type, **fields):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **fields}}


MODELS = {
    "ministral3": ("ministral3", rope("yarn", llama_4_scaling_beta=0.3, **SHORTER)),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "phi3": ("phi3", rope("default", partial_rotary_factor=0.75)),
    "olmo2": ("olmo2", {}),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.1, "logits_scaling": 4.0},
    ),
    "smollm3": ("smollm3", {"use_sliding_window": True, "no_rope_layer_interval": 2}),
    "glm4_moe": ("glm4_moe", {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5}),
    "gemma2": ("gemma2", {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9}),
    "gemma3 with a vision tower": ("gemma3", {"text_config": ALTERNATING}),
    "gemma4 with shared KV": ("gemma4_text", GEMMA_4),
    "gemma4 with experts and towers": (
        "gemma4",
        {"text_config": {**ALTERNATING, "enable_moe_block": True, "attention_k_eq_v": True}},
    ),
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 1.0}),
    "deepseek_v2": ("deepseek_v2", {"q_lora_rank": None, "topk_method": "group_limited_greedy"}),
    "deepseek_v3": ("deepseek_v3", rope("yarn", mscale=1.0, mscale_all_dim=1.0, **SHORTER)),
    "a llama with another activation": ("llama", {"hidden_act": "gelu"}),
}


@pytest.mark.parametrize(("family", "options"), MODELS.values(), ids=MODELS)
def test_it_matches_transformers(tmp_path, family, options):
    model = random_model(small_config(family, **options))
    assert_matches(loaded(model, tmp_path), model)
