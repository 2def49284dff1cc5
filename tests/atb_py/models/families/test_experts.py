"""The qwen3_moe and mixtral families against transformers, on small random models."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import atb_py as atb

SIZES = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.15,
    "eos_token_id": None,
}
QWEN = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
MODELS = {
    "mixtral": ("mixtral", {}),
    "mixtral, windowed": ("mixtral", {"sliding_window": 7, "num_local_experts": 3}),
    "qwen3_moe": ("qwen3_moe", QWEN | {"norm_topk_prob": True}),
    "qwen3_moe, every other layer": ("qwen3_moe", QWEN | {"decoder_sparse_step": 2, "moe_intermediate_size": 37}),
    "qwen3_moe, a dense layer, windowed": (
        "qwen3_moe",
        QWEN | {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 7, "attention_bias": True},
    ),
}
PROMPT = torch.randint(97, (41,), generator=torch.Generator().manual_seed(0)).tolist()


def save(name, folder, **options):
    family, fields = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | fields)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    model.save_pretrained(folder, **options)
    return model


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor([PROMPT])).logits[0]


def edit_config(folder, **changes):
    path = folder / "config.json"
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in fields.items() if value is not ...}))


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_greedy_tokens_match_transformers(name, tmp_path):
    model, llm = save(name, tmp_path), atb.LLM(tmp_path)
    torch.testing.assert_close(llm.logits(PROMPT), logits_of(model), atol=1e-4, rtol=1e-4)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False)[0, len(PROMPT) :]
    assert llm.generate([PROMPT, PROMPT[:5]], max_new_tokens=8)[0].token_ids == expected.tolist()


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_may_be_stored_as_one_tensor(name, tmp_path):
    model = save(name, tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(atb.LLM(tmp_path).logits(PROMPT), logits_of(model), atol=1e-4, rtol=1e-4)


def test_mixtral_has_its_own_defaults(tmp_path):
    model = save("mixtral", tmp_path)
    edit_config(tmp_path, rope_parameters=..., rms_norm_eps=..., num_local_experts=..., num_experts_per_tok=...)
    torch.testing.assert_close(atb.LLM(tmp_path).logits(PROMPT), logits_of(model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}], ids=str)
def test_a_step_is_native_and_its_bits_do_not_depend_on_the_batch(options, tmp_path):
    model, llm = save("qwen3_moe", tmp_path), atb.LLM(tmp_path, **options)
    logits = llm.logits(PROMPT)
    assert torch.equal(llm.logits(PROMPT[:1]), logits[:1])
    assert torch.equal(llm.logits(PROMPT[:9]), logits[:9])
    # A median, as rounded weights may tip a close choice of experts.
    assert ((logits - logits_of(model)).norm(dim=1) / logits.norm(dim=1)).median() < 0.05
    kernels = [launch.kernel for launch in llm.decoder.step.setup([llm._example_batch(1), llm._pool.memory]).launches]
    assert (kernels.count("route"), kernels.count("linear")) == (3, 3 * 5 + 1)
    assert not any(kernel.startswith("torch") for kernel in kernels)


def test_a_missing_expert_is_named(tmp_path):
    save("mixtral", tmp_path)
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.layers.1.block_sparse_moe.experts.5.w3.weight"
    save_file({key: tensor.clone() for key, tensor in tensors.items() if key != name}, tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "model.safetensors")
    with pytest.raises(atb.AtbError, match=f"no tensor {name}"):
        atb.LLM(tmp_path)


def test_more_choices_than_experts_are_refused(tmp_path):
    save("mixtral", tmp_path)
    edit_config(tmp_path, num_experts_per_tok=9)
    with pytest.raises(atb.AtbError, match="num_experts_per_tok: expected at most the 8 experts, got 9"):
        atb.LLM(tmp_path)
