"""Quantized safetensors checkpoints, against the weights that their formats' own tools read from them."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import atb_py as atb
from atb_py.models.checkpoints import patterns
from atb_py.models.checkpoints.schemes.methods import stored_tensors
from atb_py.models.checkpoints.sources import find_source

from adapters import save_adapter
from helpers import refused
from quantized_folders import compressed, random_words, save_quantized, shuffled
from tiny_models import random_model, small_config

pytestmark = pytest.mark.filterwarnings("error:.*widened")

MADE = Path(__file__).with_name("made_by_tools")
PROMPT = list(range(1, 32, 2))
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 1}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
UP = "model.layers.0.mlp.up_proj"
GROUPS = {"strategy": "group", "group_size": 32}
W4A16 = compressed("pack-quantized", num_bits=4, **GROUPS)
SCHEMES = {
    "W4A16": W4A16,
    "W4A16 with zero points": compressed("pack-quantized", num_bits=4, symmetric=False, **GROUPS),
    "W8A16": compressed("pack-quantized", num_bits=8, strategy="channel"),
    "W8A16 with zero points": compressed("pack-quantized", num_bits=8, symmetric=False, strategy="channel"),
    "W8A8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "W8A8 with zero points": compressed("int-quantized", num_bits=8, symmetric=False, strategy="tensor"),
    "FP8 by channel": compressed("float-quantized", type="float", strategy="channel"),
    "FP8 by tensor": compressed("float-quantized", type="float", strategy="tensor"),
    "FP8 by block": compressed("float-quantized", type="float", strategy="block", block_structure=[32, 32]),
    "MXFP4": compressed("mxfp4-pack-quantized", num_bits=4, type="float", scale_dtype=torch.uint8, **GROUPS),
    "GPTQ by row": random_words("gptq", 4, -1),
    "GPTQ with a short last group": random_words("gptq", 4, 96, shuffled),
    "AWQ of 8 bits": random_words("awq", 8, 64),
    "AWQ without zero points": random_words("awq", 4, 32, zero_point=False, version="GEMM"),
}


@pytest.fixture(scope="module")
def source(save_model):
    return save_model("llama", **SIZES)[0]


def matrices(folder):
    found = find_source(folder)
    return {
        name: stored for name, stored in stored_tensors(found.config(), found.tensors()).items() if stored.is_quantized
    }


def assert_same_logits(folder, model, **options):
    logits = atb.LLM(folder, dtype="float32", precision="exact").logits(PROMPT, **options)
    assert_close(logits, model(torch.tensor([PROMPT])).logits[0], atol=2e-4, rtol=2e-4)


def assert_same_model(folder, model, count=7):
    found, wanted = matrices(folder), load_file(folder / "plain/model.safetensors")
    assert len(found) == count
    for name, stored in found.items():
        assert stored.tensor().equal(wanted[name]), name
    assert_same_logits(folder, model)


@pytest.mark.parametrize("name", sorted(path.parent.name for path in MADE.glob("*/config.json")))
def test_the_files_of_auto_round_and_gptqmodel(name):
    from transformers import LlamaConfig, LlamaForCausalLM

    weights = {key: stored.tensor() for key, stored in matrices(MADE / name).items()}
    digests = {key: hashlib.sha256((w.half() + 0).contiguous().numpy()).hexdigest() for key, w in weights.items()}
    assert digests == json.loads((MADE / name / "weights.json").read_text())
    model = LlamaForCausalLM(LlamaConfig.from_pretrained(MADE / name)).requires_grad_(False)
    loaded = model.load_state_dict(load_file(MADE / name / "model.safetensors") | weights, strict=False)
    assert loaded.missing_keys == ["lm_head.weight"]
    assert_same_logits(MADE / name, model)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme(source, tmp_path, scheme):
    assert_same_model(tmp_path, save_quantized(source, tmp_path, *SCHEMES[scheme]))


@pytest.mark.parametrize("scheme", ["W8A16", "W8A8", "FP8 by channel"])
def test_widths_that_fill_no_group(save_model, tmp_path, scheme):
    source, _ = save_model("llama", num_hidden_layers=1, intermediate_size=101)
    assert_same_model(tmp_path, save_quantized(source, tmp_path, *SCHEMES[scheme]))


def test_fp8_blocks_as_transformers_reads_them(save_model, tmp_path):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(32, 32))
    owner = type("Quantizer", (), {"quantization_config": config})

    def quantize(weight):
        parts = {key.rpartition(".")[2]: t for key, t in Fp8Quantize(owner).convert({"m.weight": [weight]}).items()}
        return parts, Fp8Dequantize(owner)._dequantize_one(parts["weight"], parts["weight_scale_inv"], torch.float32)

    source, _ = save_model("qwen3", **SIZES, head_dim=32)
    assert_same_model(tmp_path, save_quantized(source, tmp_path, config.to_dict(), quantize))


@pytest.mark.parametrize("block", [[48, 96], None])
def test_fp8_with_ragged_blocks_or_none_and_with_scales_for_inputs(source, tmp_path, block):
    def quantize(weight):
        high, wide = block or weight.shape
        scales = torch.rand(-(-len(weight) // high), -(-weight.shape[1] // wide)) / 100
        codes = (weight * 200).to(torch.float8_e4m3fn)
        values = codes.float() * scales.kron(torch.ones(high, wide))[: len(weight), : weight.shape[1]]
        own = {"weight_scale_inv": scales} if block else {"weight_scale": scales.squeeze()}
        return {"weight": codes, "input_scale": torch.tensor(0.1), **own}, values

    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block}
    assert_same_model(tmp_path, save_quantized(source, tmp_path, settings, quantize))


@pytest.mark.parametrize(("family", "scheme"), [("mixtral", "AWQ of 8 bits"), ("qwen3_moe", "W4A16 with zero points")])
def test_experts(save_model, tmp_path, family, scheme):
    source, _ = save_model(family, **SIZES, **EXPERTS)
    assert_same_model(tmp_path, save_quantized(source, tmp_path, *SCHEMES[scheme]), 4 + 9)


@pytest.mark.parametrize("tied", [False, True])
def test_an_embedding_and_a_head(save_model, tmp_path, tied):
    source, _ = save_model("llama", **SIZES, tie_word_embeddings=tied)
    scheme = compressed("pack-quantized", ["Linear", "Embedding"], num_bits=4, symmetric=False, **GROUPS)
    assert_same_model(tmp_path, save_quantized(source, tmp_path, *scheme, lambda _: True), 9 - tied)


def test_each_module_takes_the_closest_target_and_some_are_ignored(source, tmp_path):
    eight = compressed("int-quantized", ["re:.*mlp"], num_bits=8, strategy="channel")
    groups = {"a": W4A16[0]["config_groups"]["group_0"], "b": eight[0]["config_groups"]["group_0"]}
    settings = W4A16[0] | {"format": "mixed-precision", "config_groups": groups, "ignore": ["lm_head", "re:.*k_proj"]}

    def quantize(weight):
        return (eight if 128 in weight.shape else W4A16)[1](weight)

    model = save_quantized(source, tmp_path, settings, quantize, lambda name: "proj" in name and "k_" not in name)
    assert_same_model(tmp_path, model, 6)


def test_gptq_with_other_settings_for_some_modules(source, tmp_path):
    settings, four = random_words(
        "gptq", 4, 32, dynamic={"-:lm_head": {}, r"+:.*\.mlp\.": {"bits": 8, "group_size": 64}}
    )
    eight = random_words("gptq", 8, 64)[1]
    model = save_quantized(source, tmp_path, settings, lambda weight: (eight if 128 in weight.shape else four)(weight))
    assert_same_model(tmp_path, model)


def test_activation_order_in_a_head_and_under_an_adapter(save_model, tmp_path):
    source, _ = save_model("llama", **SIZES, vocab_size=64)
    model = save_quantized(source, tmp_path, *random_words("gptq", 4, 32, shuffled), lambda name: "embed" not in name)
    assert_same_model(tmp_path, model, 8)
    adapter, merged = save_adapter(tmp_path / "lora", model)
    assert_same_logits(tmp_path, merged, lora=adapter)


def test_activation_order_costs_a_gather_for_each_product_and_parts_none(source, tmp_path):
    def launches(folder, order):
        save_quantized(source, folder, *random_words("gptq", 4, 32, order))
        llm = atb.LLM(folder)
        return len(llm.decoder.step.setup([llm._example_batch(1), llm._pool.memory]).launches)

    assert launches(tmp_path / "ordered", shuffled) == launches(tmp_path / "plain", None) + 4


@pytest.mark.parametrize(
    ("family", "scheme", "reason"),
    [
        ("llama", random_words("awq", 4, 16), "their groups are no multiple of 32"),
        ("llama", random_words("gptq", 4, 24, shuffled), "their groups are no multiple of 32"),
        (
            "llama",
            random_words("gptq", 4, 32, lambda groups: shuffled(groups).roll(1) * (groups > 0)),
            "differ in size",
        ),
        ("mixtral", random_words("gptq", 4, 32, shuffled), "each expert has its own activation order"),
    ],
)
def test_what_cannot_stay_packed_is_widened_with_a_warning(save_model, tmp_path, family, scheme, reason):
    model = save_quantized(save_model(family, **SIZES, **EXPERTS)[0], tmp_path, *scheme)
    with pytest.warns(UserWarning, match=rf"widened to float32, and take 0\.\d MB, as .*{reason}"):
        assert_same_logits(tmp_path, model)


def test_a_decoder_takes_the_tensors_and_the_kv_cache_has_the_dtype_of_their_floats():
    folder = MADE / "awq-4"
    decoder = atb.Decoder(json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors"))
    assert decoder.kv_spec.dtype == torch.bfloat16
    batch = atb.Batch(*map(torch.tensor, ([3], [0], [0, 1], [1], [[0]], [0])))
    kv = [torch.zeros(2, 1, 16, 2, 16, dtype=torch.bfloat16).unbind()]
    assert decoder.step(batch, kv).equal(atb.LLM(folder, precision="exact").logits([3]))


def test_quantize_takes_only_what_is_in_floats(source, tmp_path):
    save_quantized(source, tmp_path, *W4A16)
    batch = atb.Batch(*map(torch.tensor, ([3], [0], [0, 1], [1], [[0]], [0])))
    kv = [torch.zeros(2, 1, 16, 2, 16, dtype=torch.float16).unbind()]
    plain, rounded = atb.Decoder.load(tmp_path), atb.Decoder.load(tmp_path, quantize="int8")
    hidden = plain.body(batch, kv)
    assert hidden.equal(rounded.body(batch, kv))
    assert not plain.head(hidden).equal(rounded.head(hidden))


def edited(source, folder, settings=None, tensors=None):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings or {}
    (folder / "config.json").write_text(json.dumps(config))
    changed = load_file(source / "model.safetensors") | {f"{UP}.{key}": t for key, t in (tensors or {}).items()}
    save_file({name: tensor for name, tensor in changed.items() if tensor is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("awq-4", {"quant_method": "hqq"}, {}, "quant_method: expected one of gptq.*got 'hqq'"),
        ("awq-4", {"version": "gemv"}, {}, "version: Input should be 'gemm', got 'gemv'"),
        ("awq-4", {"group_size": 16}, {}, r"scales: expected shape \[4, \d+\], got \[2, "),
        ("awq-4", {}, {"qzeros": None}, "up_proj: the checkpoint has no tensor qzeros"),
        ("awq-4", {}, {"scales": torch.ones(64, 2)}, r"up_proj: scales: expected shape \[2, 64\], got \[64, 2\]"),
        ("awq-4", {}, {"qweight": torch.ones(64, 8)}, "qweight: expected torch.int32"),
        ("awq-4", {}, {"qweight": torch.ones(0, 8).int()}, "qweight: expected a matrix"),
        ("awq-4", {}, {"weight": torch.ones(64, 64)}, "either floats or codes"),
        ("awq-4", {}, {"act_scale": torch.ones(64)}, "up_proj.act_scale, for which its config has no use"),
        ("gptq-4-ordered", {"bits": 3}, {}, "bits: Input should be 4 or 8, got 3"),
        ("gptq-4-ordered", {"checkpoint_format": "marlin"}, {}, "checkpoint_format.*'marlin'"),
        ("gptq-4-ordered", {"dynamic": {"(": {}}}, {}, "dynamic.*regular expression"),
        ("gptq-4-ordered", {"dynamic": {"(a{9999}){9999}": {}}}, {}, "dynamic.*counted repeats"),
        ("gptq-4-ordered", {}, {"bias": torch.zeros(64, dtype=torch.float8_e5m2)}, "up_proj.bias, for which"),
        ("gptq-4-ordered", {}, {"g_idx": None}, "g_idx: expected a tensor, as desc_act is true"),
        ("gptq-4-ordered", {}, {"g_idx": torch.full((64,), 2).int()}, r"g_idx: expected groups in \[0, 2\)"),
        ("gptq-4-ordered", {}, {"qzeros": torch.ones(2, 4).int()}, r"qzeros: expected shape \[2, 8\]"),
        ("gptq-4-ordered", {}, {"bias": torch.ones(64)}, "up_proj.bias, for which its config has no use"),
    ],
)
def test_words_refused_by_name(tmp_path, name, settings, tensors, message):
    with refused(message):
        atb.LLM(edited(MADE / name, tmp_path, settings, tensors))


def test_a_pattern_that_backtracks_without_end_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.01)
    with refused("the config's pattern .* takes over"):
        atb.LLM(edited(MADE / "gptq-4-ordered", tmp_path, {"dynamic": {r"(.|\w|\S)*\d\d$": {}}}))


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
def test_fp8_experts_in_one_tensor_are_refused(family):
    model, settings = random_model(small_config(family, num_hidden_layers=2)), {"quant_method": "fp8"}
    tensors, name = model.state_dict(), "model.layers.1.mlp.experts.down_proj"
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(len(tensors[name]), 1, 1)}
    with refused("experts: down_proj: FP8 experts in one tensor are not supported"):
        atb.Decoder(model.config.to_dict() | {"quantization_config": settings}, tensors)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"format": "nvfp4-pack-quantized"}, {}, "format: .*got 'nvfp4-pack-quantized'"),
        ({"transform_config": {"config_groups": {}}}, {}, "transform_config"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24-bitmask"),
        ({"ignore": ["re:.*up_proj"]}, {}, "up_proj: weight: expected floats, as `ignore` names it"),
        ({"ignore": ["re:("]}, {}, "not a regular expression"),
        ({"config_groups": {}}, {}, "none of config_groups says how"),
        ({}, {"weight_scale": None}, "has no tensor weight_scale"),
        ({}, {"weight_scale": torch.ones(128, 1)}, r"weight_scale: expected shape \[128, 2\], got \[128, 1\]"),
        ({}, {"weight_shape": torch.tensor([128, 1 << 40])}, "weight_packed: expected shape"),
        ({}, {"weight_zero_point": torch.ones(16, 2).int()}, "weight_zero_point, for which"),
    ],
)
def test_compressed_tensors_refused_by_name(source, tmp_path, settings, tensors, message):
    save_quantized(source, tmp_path / "whole", *W4A16)
    with refused(message):
        atb.LLM(edited(tmp_path / "whole", tmp_path / "edited", settings, tensors))
