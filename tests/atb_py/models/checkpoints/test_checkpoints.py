"""Checkpoints as people have them: they give the right result, or one line that names the cause."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

import atb_py as atb

IDS = torch.arange(0, 250, 5)
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"


def assert_refused(model, message):
    with pytest.raises(atb.AtbError, match=message) as caught:
        atb.LLM(model).chat("a", max_new_tokens=1)
    assert "\n" not in str(caught.value)


def assert_as_in_transformers(folder, model):
    expected = model.from_pretrained(folder, dtype=torch.float32)(IDS[None]).logits[0]
    torch.testing.assert_close(atb.LLM(folder, dtype="float32").logits(IDS), expected, rtol=0, atol=3e-4)


@pytest.fixture
def edit_weights(tiny, folder):
    def edit(changes):
        for path in folder.glob("model*"):
            path.unlink()
        weights = {name: x.clone() for name, x in (tiny[1].state_dict() | changes).items() if x is not None}
        save_file(weights, folder / "model.safetensors")

    return edit


@pytest.mark.parametrize(
    "changes",
    [
        {"without": ["rope_parameters", "dtype", "head_dim"], "rope_theta": 300, "torch_dtype": "float32"},
        {"without": ["rope_parameters"], "rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"without": ["rope_parameters", "architectures", "rms_norm_eps"], "rope_scaling": None},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}},
        {"num_hidden_layers": 1, "_comment": "the first layer alone"},
        {"tie_word_embeddings": True},
    ],
    ids=str,
)
def test_spellings_and_edits_of_the_config(tiny, folder, edit_json, changes):
    edit_json(**changes)
    assert_as_in_transformers(folder, tiny[1])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tiny, folder, encoding):
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding, newline="\r\n")
    assert torch.equal(atb.LLM(folder).logits(IDS), atb.LLM(tiny[0]).logits(IDS))


@pytest.mark.parametrize("dropped", [EMBEDDING, HEAD])
def test_tied_weights_are_saved_under_either_name(tiny, folder, edit_json, edit_weights, dropped):
    edit_json(tie_word_embeddings=True)
    edit_weights({dropped: None})
    assert_as_in_transformers(folder, tiny[1])


def test_mixed_dtypes_and_an_old_rope_buffer(tiny, folder, edit_weights):
    dtypes, weights = [torch.float16, torch.bfloat16, torch.float32, torch.float64], tiny[1].state_dict()
    mixed = {name: x.to(dtypes[i % 4]) for i, (name, x) in enumerate(weights.items())}
    edit_weights(mixed | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)})
    assert_as_in_transformers(folder, tiny[1])


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_any_of_several_end_tokens_ends(folder, edit_json, name):
    tokens = atb.LLM(folder).generate(["a"], max_new_tokens=9)[0].token_ids
    edit_json(name, eos_token_id=[259, tokens[3], 258])
    llm = atb.LLM(folder)
    assert llm.generate(["a"], max_new_tokens=9)[0].token_ids == tokens[: tokens.index(tokens[3]) + 1]
    assert llm.generate(["a"], max_new_tokens=9, ignore_eos=True)[0].token_ids == tokens


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type: .* got 'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act: 'gelu'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type.*dynamic"),
        ({"rope_scaling": {"type": "linear", "facter": 2}}, "facter"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"factor": 2}}, "rope_type"),
        ({"quantization_config": {"quant_method": "awq"}}, "pre-quantized"),
        ({"without": ["hidden_size"]}, "hidden_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"intermediate_size": 101}, r"gate_proj.weight: expected shape \[101, 72\]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
    ids=str,
)
def test_a_config_is_refused_by_name(folder, edit_json, changes, message):
    edit_json(**changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"no tensor {UP}"),
        ({HEAD: None}, f"no tensor {HEAD}"),
        ({UP: torch.zeros(100, 72, dtype=torch.int8)}, "pre-quantized"),
        ({UP: torch.zeros(100, 72, dtype=torch.float8_e4m3fn)}, "pre-quantized"),
        ({UP.replace("weight", "bias"): torch.ones(100)}, "up_proj.bias, for which"),
        ({UP: torch.full((100, 72), torch.nan)}, "logits hold nan"),
    ],
)
def test_weights_are_refused_by_name(folder, edit_weights, changes, message):
    edit_weights(changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("model-00002-*", lambda data: data[:-10], "model-00002.*truncated"),
        ("model-00002-*", lambda _: b"", "model-00002.*truncated"),
        ("model-00002-*", lambda _: LFS_POINTER.encode(), "model-00002.*Git LFS pointer"),
        ("model-00002-*", None, "model-00002.*no such file"),
        ("*.index.json", lambda _: b'{"weight_map": {}}', "weight_map"),
        ("*.index.json", None, "neither model.safetensors nor model.safetensors.index.json"),
        ("tokenizer.json", lambda _: LFS_POINTER.encode(), "tokenizer.json: a Git LFS pointer"),
        ("tokenizer.json", None, "tokenizer.json: no such file"),
        ("config.json", None, "config.json: no such file"),
        ("config.json", lambda data: data.replace(b"{", b"{ // mine", 1), "config.json: not valid JSON.* line 1"),
        ("config.json", lambda data: data.replace(b"{", b'{"mlp_bias": true,', 1), "mlp_bias is given twice"),
        ("chat_template.jinja", None, "no chat template"),
        ("chat_template.jinja", lambda data: data.decode().encode("utf-16"), "chat_template.jinja: not valid UTF-8"),
        ("chat_template.jinja", lambda _: b"{{ messages | length // 0 }}", "chat template failed"),
        ("chat_template.jinja", lambda _: b"", "chat_template.jinja: expected a Jinja template"),
        ("chat_template.jinja", lambda _: b"{{ messages.append(1) }}", "chat template failed.*unsafe"),
    ],
)
def test_a_damaged_file_is_named(folder, pattern, change, message):
    [path] = folder.glob(pattern)
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    assert_refused(folder, message)


def test_templates_in_their_other_forms(tiny, folder, edit_json):
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    marked = "{% generation %}" + template + "{%- endgeneration %}"
    named = [{"name": "tool_use", "template": ""}, {"name": "default", "template": template}]
    for form in (template, marked, named):
        edit_json("tokenizer_config.json", chat_template=form, bos_token={"content": "<s>"})
        assert atb.LLM(folder)._chat_ids("a") == atb.LLM(tiny[0])._chat_ids("a")
    edit_json("tokenizer_config.json", chat_template="chatml")
    assert_refused(folder, "tokenizer_config.json: chat_template")


def test_no_pickle_is_loaded_and_no_code_is_run(tiny, folder, edit_json):
    (folder / "custom.py").write_text("raise SystemExit('the code was run')")
    edit_json(auto_map={"AutoModelForCausalLM": "custom.Model"})
    assert torch.equal(atb.LLM(folder).logits(IDS), atb.LLM(tiny[0]).logits(IDS))
    for path in folder.glob("model*"):
        path.unlink()
    torch.save(tiny[1].state_dict(), folder / "pytorch_model.bin")
    assert_refused(folder, "pickles.*never loaded")


def test_a_path_that_is_no_folder(folder):
    assert_refused(folder / "config.json", "expected a model's folder, got a file")
    assert_refused(f"{folder}s", "expected a model's folder, got no such path")
    assert_refused(None, "model: expected a hub name or a folder")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Stands in for the hub, which has the one model me/tiny. Gives the folder that files are downloaded to."""
    cache = tmp_path / "cache"
    cache.mkdir()

    def download(name, allow_patterns):
        if name != "me/tiny":
            raise OSError("404 Client Error.\n\nRepository Not Found")
        for path in (path for pattern in allow_patterns for path in folder.glob(pattern)):
            shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return cache


def test_a_download_takes_no_pickle_and_no_code(folder, hub):
    wanted = {path.name for path in folder.iterdir()}
    (folder / "pytorch_model.bin").touch()
    (folder / "custom.py").touch()
    atb.LLM("me/tiny")
    assert {path.name for path in hub.iterdir()} == wanted


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(folder, hub):
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    assert_refused("me/tiny", "gpt2")
    assert not any(hub.glob("*.safetensors"))


def test_a_mistyped_name(hub):
    assert_refused("me/tyni", "me/tyni: not a folder here, and not to be had from the hub")
