"""The families that are traced from transformers, against transformers, on small random models."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import atb_py as atb
from atb_py.bench.model_floor import weight_bytes
from atb_py.models.families import choosing

from helpers import randn, refused
from tiny_models import assert_matches, loaded, logits_of, prompts, random_model, small_config

GPT2 = "openai-community/gpt2"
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
    "bloom": ("bloom", {"hidden_size": 48, "n_head": 6}),
    "mpt": ("mpt", {"d_model": 48, "n_heads": 6, "attn_config": {"clip_qkv": 1.0}}),
    "gpt_neo": ("gpt_neo", {}),
    "a llama with another activation": ("llama", {"hidden_act": "gelu"}),
}


@pytest.mark.parametrize(("family", "options"), MODELS.values(), ids=MODELS)
def test_it_matches_transformers(tmp_path, family, options):
    model = random_model(small_config(family, **options))
    assert_matches(loaded(model, tmp_path), model)


def launches(llm):
    return [launch.kernel for launch in llm._stepper.plan(1).launches]


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"tie_word_embeddings": True}), ("qwen3", {}), ("qwen3_moe", {"norm_topk_prob": True})],
)
def test_tracing_gives_the_launches_of_the_hand_written_family(tmp_path, monkeypatch, family, options):
    written = loaded(random_model(small_config(family, num_hidden_layers=2, **options)).bfloat16(), tmp_path)
    monkeypatch.delitem(choosing.WRITTEN, family)
    traced = atb.LLM(tmp_path)
    assert type(traced._config) is not type(written._config)
    # After a mixture, the last residual is added before Pad in one, and by the norm after it in the other.
    same = slice(-5 if "moe" in family else None)
    assert launches(traced)[same] == launches(written)[same]
    assert len(launches(traced)) == len(launches(written))
    assert weight_bytes(traced) == weight_bytes(written)


def test_the_trained_gpt2_gives_transformers_tokens():
    llm, stock = atb.LLM(GPT2), transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    ids = torch.tensor([llm.tokenizer.encode("The capital of France is")])
    expected = stock.generate(ids, max_new_tokens=16, do_sample=False)[0, ids.shape[1] :]
    assert llm.generate("The capital of France is", max_new_tokens=16)[0].token_ids == expected.tolist()


STRETCHED = {
    "longrope": (
        "phi3",
        {
            "original_max_position_embeddings": 16,
            **rope("longrope", short_factor=[1.0 + i / 9 for i in range(8)], long_factor=[2.0 + i for i in range(8)]),
        },
    ),
    "dynamic": ("llama", {"max_position_embeddings": 16, **rope("dynamic", factor=4.0)}),
}


@pytest.mark.parametrize(("family", "options"), STRETCHED.values(), ids=STRETCHED)
def test_a_rope_that_depends_on_the_length_goes_by_each_sequences_own(tmp_path, family, options):
    model = random_model(small_config(family, num_hidden_layers=2, eos_token_id=None, **options))
    llm, given = loaded(model, tmp_path), prompts(3, 12, 40)
    for ids, result in zip(given, llm.generate(given, max_new_tokens=8), strict=True):
        torch.testing.assert_close(llm.logits(ids), logits_of(copy.deepcopy(model), ids), rtol=0, atol=1e-3)
        stock = copy.deepcopy(model).generate(torch.tensor([ids]), max_new_tokens=8, use_cache=family != "phi3")
        assert ids + result.token_ids == stock[0].tolist()


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("deepseek"), random_model(small_config("deepseek_v3", num_hidden_layers=2))
    model.save_pretrained(folder)
    return folder, model


def test_only_the_latent_is_kept(deepseek):
    decoder = atb.Decoder.load(deepseek[0], dtype="bfloat16")
    assert [spec.bytes_per_token for spec in decoder.layer_specs] == [(32 + 8) * 2] * 2
    with refused("layer_specs says what each keeps"):
        _ = decoder.kv_spec
    with refused("kv_cache_dtype.*latent"):
        atb.Decoder.load(deepseek[0], kv_cache_dtype="int8")
    with refused("tensor_parallel: expected 1, as deepseek_v3 is traced"):
        atb.LLM(deepseek[0], tensor_parallel=2)


def test_quantizing_shrinks_every_product_and_keeps_the_logits(deepseek):
    folder, model = deepseek
    plain, quantized, [ids] = atb.LLM(folder), atb.LLM(folder, quantize="int8"), prompts(20)
    assert weight_bytes(quantized) < 0.4 * weight_bytes(plain)
    truth = logits_of(model, ids)
    assert 0 < ((quantized.logits(ids) - truth).norm(dim=1) / truth.norm(dim=1)).median() < 0.05


def test_an_adapter_applies_to_a_traced_family(tmp_path):
    model = random_model(small_config("phi3", num_hidden_layers=2))
    llm, [ids], factors = loaded(model, tmp_path / "base"), prompts(9), {}
    for name in ("model.layers.0.self_attn.qkv_proj", "model.layers.1.mlp.down_proj"):
        weight = model.get_submodule(name).weight
        a, b = randn(4, weight.shape[1]) / 8, randn(weight.shape[0], 4) / 8
        factors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
        weight += b @ a
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 4}))
    torch.testing.assert_close(llm.logits(ids, lora=tmp_path), logits_of(model, ids), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("gpt2", {"model_type": "gpt9"}, "'gpt9' cannot be run: transformers .* does not define it"),
        ("t5", {"is_encoder_decoder": True}, "it has an encoder"),
        ("vit", {}, "no causal language model"),
        ("mamba", {}, "'mamba' cannot be run: it keeps a state"),
        ("mpt", {"attn_config": {"alibi_bias_max": 16}}, "alibi_bias_max"),
        ("xglm", {}, "computes its attention itself"),
        ("falcon", {"alibi": True}, "attention"),
        ("bert", {"is_decoder": False}, "'bert' cannot be run"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "neither causal"),
        ("recurrent_gemma", {}, "a state in its own modules"),
        ("roberta", {}, "positions"),
        ("diffllama", {}, "other keys and values"),
        ("gpt2", {"n_layer": 10**9}, "n_layer: expected at most 4096"),
        ("gemma3", {"text_config": {"num_hidden_layers": 10**9}}, "num_hidden_layers: expected at most 4096"),
        ("olmo2", {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping: 30.0 is not supported"),
        ("olmo2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor: 0.5 is not supported"),
        ("gemma3_text", rope("linear", factor=8.0), "the rope's factor"),
        ("olmo2", {"max_position_embeddings": -1}, "max_position_embeddings: expected an integer above 0"),
        ("olmo2", {"sliding_window": 8}, "sliding_window"),
        ("olmo2", {"hidden_size": "wide"}, "hidden_size"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
    ],
)
def test_what_cannot_be_run_right_is_refused_by_its_config_alone(tmp_path, family, changes, reason):
    (tmp_path / "config.json").write_text(json.dumps(small_config(family).to_dict() | changes))
    with refused(reason):
        atb.LLM(tmp_path)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model.layers.0.self_attn.kv_b_proj.weight": None}, "no tensor model.layers.0.self_attn.kv_b_proj.weight"),
        ({"model.layers.1.mlp.experts.3.up_proj.weight": None}, "as many of each matrix"),
        ({"model.layers.1.mlp.experts.3.down_proj.weight": torch.ones(2, 2)}, "matrices of one shape"),
        ({"model.norm.weight": torch.ones(3)}, r"model.norm.weight: expected shape \[64\]"),
        ({"model.layers.0.self_attn.o_proj.bias": torch.ones(64)}, "o_proj.bias, for which its config has no use"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(deepseek, changes, reason):
    folder, model = deepseek
    tensors = load_file(folder / "model.safetensors") | changes
    with refused(reason):
        atb.Decoder(model.config.to_dict(), {name: x for name, x in tensors.items() if x is not None})


@pytest.mark.parametrize(
    ("family", "further"),
    [
        ("mistral3", "language_model.model.layers.4.eh_proj.weight"),
        ("qwen3_5", "mtp.fc.weight"),
        ("gemma4_unified", "model.language_model.layers.4.eh_proj.weight"),
    ],
)
def test_further_layers_and_towers_are_left_unread(tmp_path, recwarn, family, further):
    config = small_config(family, tie_word_embeddings=True)
    model = random_model(config, transformers.AutoModelForImageTextToText)
    model.save_pretrained(tmp_path)
    tensors = {name: x for name, x in load_file(tmp_path / "model.safetensors").items() if "vision" not in name}
    save_file(tensors | {further: torch.ones(1)}, tmp_path / "model.safetensors")
    assert_matches(atb.LLM(tmp_path), model)
    assert not [warning for warning in recwarn if "atb-py" in str(warning.message)]
