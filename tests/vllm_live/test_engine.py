"""vLLM's engine in this process, which starts far sooner than a server."""

from pathlib import Path

import pytest
import torch
from vllm import LLM, EngineArgs, SamplingParams

import atb_py as atb
from atb_py.integrations.vllm.gguf_folder import folder_for
from atb_py.models.checkpoints.gguf.model import GgufModel

import tiny_models
from adapters import save_adapter
from pages import ROOT, blocks
from quantized_folders import compressed, save_quantized

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"max_model_len": 128, "kv_cache_memory_bytes": 16 << 20}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
TRACED = {
    "mistral3": {},
    "gemma4_text": {**ALTERNATING, "num_kv_shared_layers": 2},
    "gpt_oss": {},
    "deepseek_v3": {},
}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mistral", {"sliding_window": 8}),
        ("mixtral", {"num_local_experts": 4}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 24, "tie_word_embeddings": True}),
    ],
)
def test_a_family_matches_transformers(random_model, family, options):
    folder, model = random_model(family, **options)
    engine = LLM(folder, dtype="float32", skip_tokenizer_init=True, **SMALL)
    prompt = list(range(100, 300, 5))
    [result] = engine.generate({"prompt_token_ids": prompt}, SamplingParams(temperature=0, ignore_eos=True))
    new = list(result.outputs[0].token_ids)
    assert new == model(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize("family", TRACED)
def test_a_traced_family_matches_transformers(tmp_path, family):
    model = tiny_models.random_model(tiny_models.small_config(family, **TRACED[family]))
    model.save_pretrained(tmp_path)
    engine = LLM(str(tmp_path), dtype="float32", skip_tokenizer_init=True, max_num_batched_tokens=24, **SMALL)
    prompts = tiny_models.prompts(37, 1, 7)
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    for prompt, result in zip(
        prompts, engine.generate(requests, SamplingParams(temperature=0, ignore_eos=True)), strict=True
    ):
        new = list(result.outputs[0].token_ids)
        assert new == tiny_models.logits_of(model, prompt + new)[len(prompt) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5"])
def test_a_family_with_states_is_refused_by_name(tmp_path, family):
    tiny_models.random_model(tiny_models.small_config(family)).save_pretrained(tmp_path)
    with pytest.raises((atb.AtbError, ValueError), match=f"{family}.* cannot be served: .*recurrent states"):
        EngineArgs(str(tmp_path)).create_engine_config()


def test_the_context_ends_where_a_rope_would_change(random_model):
    folder, _ = random_model("llama", rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4})
    assert EngineArgs(folder).create_engine_config().model_config.max_model_len == 128
    with pytest.raises((atb.AtbError, ValueError), match="--max-model-len: expected at most 128"):
        EngineArgs(folder, max_model_len=129).create_engine_config()


@pytest.mark.parametrize("name", ["gptq-4-ordered", "awq-4"])
def test_a_quantized_checkpoint(name):
    folder = str(ROOT / "tests/atb_py/models/checkpoints/made_by_tools" / name)
    assert_our_own_tokens(folder, folder)


@pytest.mark.parametrize("method", ["compressed-tensors", "fp8"])
def test_fp8_blocks(random_model, tmp_path, method):
    settings, quantize = compressed("float-quantized", type="float", strategy="block", block_structure=[32, 32])
    settings = (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
        if method == "fp8"
        else settings
    )
    save_quantized(Path(random_model("llama")[0]), folder := tmp_path / "quantized", settings, quantize)
    assert_our_own_tokens(str(folder), folder)


def test_a_gguf_file(random_model, tmp_path, monkeypatch):
    save_gguf = pytest.importorskip("gguf_files", reason="needs the gguf extra").save_gguf
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    save_gguf(path := tmp_path / "model.gguf", random_model("mixtral", num_local_experts=4)[1], "Q4_0")
    assert_our_own_tokens(str(folder_for(GgufModel(path))), path, additional_config={"atb_gguf": str(path)})


def assert_our_own_tokens(served, model, **options):
    engine = LLM(served, dtype="float32", skip_tokenizer_init=True, **SMALL | {"max_model_len": 64}, **options)
    [result] = engine.generate({"prompt_token_ids": [5, 9, 20]}, SamplingParams(temperature=0, ignore_eos=True))
    [wanted] = atb.LLM(model, dtype="float32").generate([[5, 9, 20]], max_new_tokens=16, ignore_eos=True)
    assert list(result.outputs[0].token_ids) == wanted.token_ids


def test_a_causal_model_embeds_when_it_is_asked_to(random_model):
    folder, model = random_model("qwen3", head_dim=24)
    engine = LLM(folder, runner="pooling", dtype="float32", tokenizer=MODEL, **SMALL)
    [result] = engine.embed({"prompt_token_ids": [7, 8, 200]})
    last = model.model(torch.tensor([[7, 8, 200]])).last_hidden_state[0, -1]
    torch.testing.assert_close(torch.tensor(result.outputs.embedding), last / last.norm(), atol=1e-5, rtol=0)


def test_bf16_gives_the_tokens_of_our_own_loop():
    prompts = ["Once upon a time", "The capital of France is", "def fibonacci(n):"]
    results = LLM(MODEL, **SMALL).generate(prompts, SamplingParams(temperature=0, max_tokens=16, ignore_eos=True))
    wanted = atb.LLM(MODEL).generate(prompts, max_new_tokens=16, ignore_eos=True)
    assert [list(result.outputs[0].token_ids) for result in results] == [result.token_ids for result in wanted]


def test_the_manuals_script(capsys):
    [script] = blocks(ROOT / "docs/serving.md", "offline.py")
    exec(script, {"__name__": "__main__"})
    [wanted] = atb.LLM(MODEL, quantize="int8").generate("Once upon a time", max_new_tokens=16)
    assert wanted.text in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculative_config": {"model": MODEL, "num_speculative_tokens": 2}}, "other than ngram"),
        ({"runner": "pooling", "convert": "classify"}, "other than embeddings"),
        ({"tensor_parallel_size": 2}, "expected one of 1, 3, to split 9 heads"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype"),
        ({"load_format": "dummy"}, "--load-format"),
        ({"model_impl": "transformers"}, "architecture|--model-impl"),
    ],
)
def test_what_we_do_not_support_is_refused_at_start_up(options, message):
    with pytest.raises((atb.AtbError, ValueError), match=message):
        EngineArgs(MODEL, **options).create_engine_config()


def test_the_variable_for_kv_memory_counts_unless_the_flag_is_given(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "3")
    configs = [EngineArgs(MODEL, **options).create_engine_config() for options in ({}, SMALL)]
    assert [config.cache_config.kv_cache_memory_bytes for config in configs] == [3 << 30, 16 << 20]


def test_an_adapter_beside_the_checkpoint_is_not_ignored(random_model):
    folder, model = random_model("llama")
    save_adapter(Path(folder), model)
    with pytest.raises((atb.AtbError, ValueError), match="has a LoRA adapter"):
        EngineArgs(folder).create_engine_config()
    with pytest.warns(UserWarning, match="has a LoRA adapter"):
        EngineArgs(folder, enable_lora=True).create_engine_config()
