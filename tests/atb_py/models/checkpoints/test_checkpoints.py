"""Checkpoints as people have them: they give the right result, or one line that names the cause."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

import atb_py as atb
from atb_py.models.checkpoints.config import read_config

INDEX = "model.safetensors.index.json"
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
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "finetuned": True}},
        {"rope_scaling": {"type": "yarn", "factor": None, "original_max_position_embeddings": 256}},
        {"architectures": ["LLaMAForCausalLM"], "sliding_window": 0, "max_window_layers": None},
    ],
    ids=str,
)
def test_spellings_and_edits_of_the_config(tiny, folder, edit_json, changes):
    edit_json(**changes)
    assert_as_in_transformers(folder, tiny[1])


written_and_traced = pytest.mark.parametrize("activation", ["silu", "gelu"])


@written_and_traced
def test_a_mistyped_key_of_the_rope_is_named(folder, edit_json, activation):
    edit_json(hidden_act=activation, rope_scaling={"type": "yarn", "factor": 2, "beta_fats": 16})
    with pytest.warns(UserWarning, match="beta_fats"):
        atb.Decoder.load(folder)


@written_and_traced
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor: 0.5 is not supported"),
        ({"rope_scaling": {"type": "default", "mrope_section": [2, 2, 2]}}, "mrope_section"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "full_attention"),
        ({"rope_scaling": {"factor": 2}}, "factor: expected a rope_type that scales"),
    ],
    ids=str,
)
def test_a_key_of_the_rope_that_would_be_ignored_is_refused(folder, edit_json, activation, changes, message):
    edit_json(hidden_act=activation, **changes)
    assert_refused(folder, message)


@written_and_traced
def test_a_pasted_rope_scaling_keeps_the_base(folder, edit_json, activation):
    base, scaling = {"rope_type": "default", "rope_theta": 300.0}, {"rope_type": "linear", "factor": 2.0}
    edit_json(hidden_act=activation, rope_parameters=base | scaling)
    wanted = atb.LLM(folder).logits(IDS)
    edit_json(rope_parameters=base, rope_scaling=scaling)
    assert torch.equal(atb.LLM(folder).logits(IDS), wanted)


def test_a_window_in_a_family_that_has_none_is_named(folder, edit_json):
    edit_json(sliding_window=8)
    with pytest.warns(UserWarning, match="sliding_window: 8 changes nothing"):
        atb.Decoder.load(folder)


def test_a_false_in_quotes_is_false(save_model):
    config = save_model("qwen2")[1].config.to_dict() | {
        "layer_types": None,
        "max_window_layers": 0,
        "sliding_window": 8,
    }
    windows = [read_config(config | {"use_sliding_window": word}).config.window(0) for word in ("false", "true")]
    assert windows == [None, 8]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tiny, folder, encoding):
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding, newline="\r\n")
    assert torch.equal(atb.LLM(folder).logits("Grüße"), atb.LLM(tiny[0]).logits("Grüße"))


@pytest.mark.parametrize("dropped", [EMBEDDING, HEAD])
def test_tied_weights_are_saved_under_either_name(tiny, folder, edit_json, edit_weights, dropped):
    edit_json(tie_word_embeddings=True)
    edit_weights({dropped: None})
    assert_as_in_transformers(folder, tiny[1])


def test_a_tied_head_in_bytes_is_refused(folder, edit_json, edit_weights):
    edit_json(tie_word_embeddings=True)
    edit_weights({HEAD: torch.zeros(260, 72, dtype=torch.float8_e4m3fn)})
    assert_refused(folder, "lm_head.weight: expected floats of 16 bits")


def test_mixed_dtypes_and_an_old_rope_buffer(tiny, folder, edit_weights):
    dtypes, weights = [torch.float16, torch.bfloat16, torch.float32, torch.float64], tiny[1].state_dict()
    mixed = {name: x.to(dtypes[i % 4]) for i, (name, x) in enumerate(weights.items())}
    edit_weights(mixed | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)})
    assert_as_in_transformers(folder, tiny[1])


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_any_of_several_end_tokens_ends(folder, edit_json, name):
    tokens = atb.LLM(folder).generate(["a"], max_new_tokens=9)[0].token_ids
    edit_json("generation_config.json", eos_token_id=258)
    edit_json(name, eos_token_id=[259, tokens[3], 258])
    llm = atb.LLM(folder)
    assert llm.generate(["a"], max_new_tokens=9)[0].token_ids == tokens[: tokens.index(tokens[3]) + 1]
    assert llm.generate(["a"], max_new_tokens=9, ignore_eos=True)[0].token_ids == tokens


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama9"}, "model_type 'llama9' cannot be run"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "wiggle"}, "cannot be run: transformers knows no 'wiggle'"),
        ({"rope_scaling": {"type": "cubic", "factor": 2}}, "rope_type.*cubic"),
        ({"rope_scaling": {"type": "linear", "factor": float("inf")}}, "factor"),
        ({"rope_parameters": 5, "rope_scaling": {"type": "default"}}, "rope_parameters"),
        ({"architectures": 5}, "architectures"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers.*4096"),
        ({"num_attention_heads": 10**9}, "num_attention_heads.*4096"),
        ({"model_type": "mixtral", "architectures": None, "num_local_experts": 10**9}, "num_experts.*4096"),
        ({"transformers_weights": "../model.safetensors"}, "within the model's folder"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"head_dim": 11}, "the size of a head: expected an even one"),
        ({"model_type": "mistral", "sliding_window": 2**64}, "sliding_window"),
        ({"model_type": "olmo2", "num_labels": 10**9}, "num_labels: expected at most"),
        ({"hidden_size": "x" * 5000}, r"hidden_size: .{,200}$"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method.*bitsandbytes"),
        ({"without": ["hidden_size"]}, "hidden_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"intermediate_size": 101}, r"my model: .*gate_proj.weight: expected shape \[101, 72\]"),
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
        ({UP: torch.zeros(100, 72, dtype=torch.int8)}, "or a quantization_config"),
        ({UP: torch.zeros(100, 72, dtype=torch.float8_e4m3fn)}, "or a quantization_config"),
        ({UP.replace("weight", "bias"): torch.ones(100)}, "up_proj.bias, for which"),
        ({f"{UP}\n": torch.ones(1)}, "model.safetensors: damaged: a tensor's name"),
        ({UP: torch.empty(0, 2**62)}, "a shape that a tensor can have"),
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
        ("tokenizer_config.json", lambda _: b'{"model_max_length": "8k"}', "model_max_length: expected a number"),
        ("config.json", None, "config.json: no such file"),
        ("config.json", lambda data: data.replace(b"{", b"{ // mine", 1), "config.json: not valid JSON.* line 1"),
        ("config.json", lambda data: data.replace(b"{", b'{"mlp_bias": true,', 1), "mlp_bias is given twice"),
        ("config.json", lambda _: b'{"a":' * 600 + b"1" + b"}" * 600, "config.json: .* levels of nesting"),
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
        edit_json("tokenizer_config.json", chat_template=form, bos_token={"__type": "AddedToken", "content": "<s>"})
        assert atb.LLM(folder)._prompts.chat_ids("a") == atb.LLM(tiny[0])._prompts.chat_ids("a")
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
    assert_refused(f"/{'s' * 300}", "expected a model's folder, got no such path")
    for name in (None, "~\0"):
        assert_refused(name, "model: expected a hub name or a folder")


def test_a_file_that_is_no_file(folder):
    (folder / "config.json").unlink()
    os.mkfifo(folder / "config.json")
    assert_refused(folder, "config.json: not a plain file")


@pytest.mark.parametrize(
    "rename",
    [lambda name: name.removeprefix("model."), lambda name: f"model.{name}"],
    ids=["without the prefix", "with it twice"],
)
def test_tensor_names_as_other_tools_wrote_them(tiny, folder, edit_json, edit_weights, rename):
    weights = tiny[1].state_dict()
    edit_weights(dict.fromkeys(weights) | {rename(name): x for name, x in weights.items()})
    edit_json(architectures=["LlamaModel"])
    assert_as_in_transformers(folder, tiny[1])


def test_a_further_head_is_left_out_with_a_warning(tiny, folder, edit_weights):
    edit_weights({"v_head.summary.weight": torch.ones(1, 72)})
    with pytest.warns(UserWarning, match="v_head"):
        assert_as_in_transformers(folder, tiny[1])


def test_the_config_may_name_the_weights(tiny, folder, edit_json):
    (folder / INDEX).rename(folder / "mine.safetensors.index.json")
    edit_json(transformers_weights="mine.safetensors.index.json")
    assert_as_in_transformers(folder, tiny[1])


def test_a_mistral_with_layer_types_as_transformers_saves_it(save_model):
    options = {"sliding_window": 8, "head_dim": 12, "layer_types": ["full_attention", "sliding_attention"]}
    assert_as_in_transformers(*save_model("ministral", **options))


@pytest.mark.parametrize("stale", [min, max])
def test_the_index_decides_between_two_copies(tiny, folder, stale):
    shards = json.loads((folder / INDEX).read_text())["weight_map"]
    shard = stale(shards.values())
    copies = {name: -x for name, x in tiny[1].state_dict().items() if shards[name] != shard}
    save_file(load_file(folder / shard) | copies, folder / "new")
    (folder / "new").replace(folder / shard)
    assert torch.equal(atb.LLM(folder).logits(IDS), atb.LLM(tiny[0]).logits(IDS))


@pytest.mark.parametrize("spell", [lambda path: f"../{path.name}", str, lambda path: f"a/../../{path.name}"])
def test_an_index_cannot_lead_out_of_its_folder(tiny, folder, edit_json, spell):
    save_file(tiny[1].state_dict(), outside := folder.parent / "other.safetensors")
    edit_json(INDEX, weight_map=dict.fromkeys(tiny[1].state_dict(), spell(outside)))
    assert_refused(folder, "a file within the model's folder")
