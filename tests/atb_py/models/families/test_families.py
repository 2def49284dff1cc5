"""Small random models of each family, against transformers."""

import pytest
import torch

import atb_py as atb


def rope(rope_type, **fields):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **fields}}


SHORTER = {"factor": 8.0, "original_max_position_embeddings": 128}
WINDOW = {"use_sliding_window": True, "sliding_window": 37}
MODELS = {
    "llama": ("llama", {}),
    "llama, tied and sharded": ("llama", {"tie_word_embeddings": True, "shard_size": "100KB"}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2}),
    "llama, one KV head of 80": ("llama", {"num_key_value_heads": 1, "head_dim": 80}),
    "linear rope": ("llama", rope("linear", factor=4.0)),
    "llama3 rope": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORTER)),
    "yarn": ("qwen2", rope("yarn", **SHORTER)),
    "yarn, tuned": (
        "qwen3",
        rope("yarn", beta_fast=8.0, beta_slow=2.0, truncate=False, attention_factor=1.1, **SHORTER),
    ),
    "yarn with mscale": ("llama", rope("yarn", mscale=2.0, mscale_all_dim=0.5, **SHORTER)),
    "mistral": ("mistral", {"sliding_window": None, "num_key_value_heads": 6}),
    "mistral with a window": ("mistral", {"sliding_window": 37}),
    "qwen2, tied": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 with a window that is off": ("qwen2", {"sliding_window": 37, "max_window_layers": 0}),
    "qwen2 with a window in its last layer": ("qwen2", {**WINDOW, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3 with biases and layer types": (
        "qwen3",
        {**WINDOW, "head_dim": 24, "attention_bias": True, "layer_types": ["sliding_attention", "full_attention"]},
    ),
}
IDS = torch.randint(260, (200,), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("family", "options"), MODELS.values(), ids=MODELS)
def test_logits_and_greedy_tokens_are_transformers(save_model, family, options):
    folder, model = save_model(family, **options)
    llm = atb.LLM(folder)
    new = llm.generate([IDS], max_new_tokens=8)[0].token_ids
    ids = torch.cat([IDS, torch.tensor(new)])
    expected = model.double()(ids[None]).logits[0]
    torch.testing.assert_close(llm.logits(ids), expected.float(), rtol=0, atol=3e-4)
    assert new == expected[len(IDS) - 1 : -1].argmax(1).tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_lose_less_than_in_transformers(save_model, dtype):
    folder, model = save_model("qwen3", head_dim=32)
    model.to(dtype).save_pretrained(folder)
    llm = atb.LLM(folder, precision="exact")
    assert llm.decoder.kv_spec.dtype == dtype
    theirs = model.from_pretrained(folder, dtype=dtype)(IDS[None]).logits[0]
    truth = model.from_pretrained(folder, dtype=torch.float64)(IDS[None]).logits[0]
    assert (llm.logits(IDS) - truth).norm() < (theirs - truth).norm() / 2
    assert (atb.LLM(folder, precision="fast").logits(IDS) - truth).norm() < (theirs - truth).norm()


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", ["llama with biases", "mistral with a window", "qwen2, tied", "qwen3"])
def test_a_layer_is_at_most_8_launches(save_model, name, quantize):
    family, options = MODELS[name]

    def launches(layers):
        llm = atb.LLM(save_model(family, num_hidden_layers=layers, **options)[0], quantize=quantize)
        plan = llm.decoder.step.setup([llm._example_batch(1), llm._pool.memory])
        return [launch.kernel for launch in plan.launches]

    two, three = launches(2), launches(3)
    assert not any(kernel.startswith("torch") for kernel in three)
    # int8 adds a launch for each activation that its producer cannot quantize.
    assert 0 < len(three) - len(two) <= (10 if quantize else 8)
