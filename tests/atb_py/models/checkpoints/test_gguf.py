"""GGUF files that the gguf package wrote, against the weights that it reads from them."""

import struct
import sys

import gguf
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import atb_py as atb
from atb_py.models.checkpoints.gguf.kinds import KINDS, stored_as
from atb_py.models.checkpoints.gguf.model import GgufModel

from adapters import save_adapter
from gguf_files import quantized, save_gguf
from helpers import refused

PROMPT = list(range(3, 250, 11))
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}  # for K-quants
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
UNMERGED = {"model": "gpt2", "pre": "qwen2", "tokens": ["a", "aa"], "token_type": [1, 1]}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"head_dim": 32, "sliding_window": None},
    "mixtral": EXPERTS,
    "qwen2": {"num_key_value_heads": 1},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": {**EXPERTS, "moe_intermediate_size": 32, "norm_topk_prob": True},
}


@pytest.fixture(scope="module")
def small(save_model):
    return save_model("llama", **SMALL)[1]


@pytest.fixture(scope="module")
def wide(save_model):
    return save_model("llama", **WIDE)[1]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my model.gguf"


def assert_same_logits(path, model):
    logits = atb.LLM(path, dtype="float32", precision="exact").logits(PROMPT)
    assert_close(logits, model(torch.tensor([PROMPT])).logits[0], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_any_block_has_the_values_that_the_package_gives_it(kind):
    number = gguf.GGMLQuantizationType[kind]
    block, size = gguf.GGML_QUANT_SIZES[number]
    data = np.random.default_rng(0).integers(256, size=(3, 200, 5 * size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        wanted = torch.from_numpy(gguf.quants.dequantize(data, number))
    coded = stored_as(kind, (3, 200, 5 * block), lambda: torch.from_numpy(data)).coded()
    assert_close(coded.dequantized(), wanted, atol=0, rtol=0, equal_nan=True)
    assert coded.data.data_ptr() == data.ctypes.data


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *KINDS])
def test_a_model_of_each_kind(wide, path, kind):
    model = save_gguf(path, wide, kind)
    tensors = GgufModel(path).tensors()
    assert tensors.keys() == model.state_dict().keys()
    for name, weight in model.state_dict().items():
        assert tensors[name].tensor().float().equal(weight), name
    assert_same_logits(path, model)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_mixed_kinds(save_model, path, family):
    kinds = {"token_embd": "Q8_0", "attn_v": "Q5_1", "attn_output": "F16", "ffn_down": "MXFP4"}
    model = save_model(family, **SMALL | FAMILIES[family])[1]
    model = save_gguf(path, model, lambda name: next((kinds[part] for part in kinds if part in name), "Q4_0"))
    assert_same_logits(path, model)


def test_a_sliding_window(save_model, path):
    model = save_model("mistral", **SMALL, sliding_window=5)[1]
    assert_same_logits(path, save_gguf(path, model, own={"attention.sliding_window": 5}))


@pytest.mark.parametrize(
    ("rope", "keys"),
    [
        ({"rope_type": "linear", "factor": 4.0}, {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}),
        ({"rope_type": "linear", "factor": 4.0}, {"rope.scale_linear": 4.0}),
        ({"rope_type": "default"}, {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}),
        (
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "beta_fast": 8.0},
            {
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": 4.0,
                "rope.scaling.original_context_length": 256,
                "rope.scaling.yarn_beta_fast": 8.0,
            },
        ),
    ],
)
def test_rope_scaling(save_model, path, rope, keys):
    model = save_model("llama", **SMALL, rope_parameters={"rope_theta": 500.0, **rope})[1]
    assert_same_logits(path, save_gguf(path, model, own=keys))


def test_rope_factors(save_model, small, path):
    model = save_model("llama", **SMALL, rope_parameters={"rope_theta": 10000.0, "rope_type": "llama3", **LLAMA3})[1]
    factors = small.model.rotary_emb.inv_freq / model.model.rotary_emb.inv_freq
    assert_same_logits(path, save_gguf(path, model, tensors={"rope_freqs.weight": factors.numpy()}))


def test_a_split_model_by_any_of_its_parts(small, path):
    model = save_gguf(path, small, "Q8_0", split_max_tensors=8)
    first, second, third = sorted(path.parent.iterdir())
    assert_same_logits(second, model)
    with refused("split.count 3; a split model needs all its parts"):
        atb.LLM(first.rename(path))
    path.rename(first)
    first.write_bytes(first.read_bytes().replace(b"tensors.count\5\0\0\0\x15", b"tensors.count\5\0\0\0\x16"))
    with refused("split.tensors.count: expected 21"):
        atb.LLM(first)
    third.unlink()
    with refused("00003-of-00003.gguf: no such file"):
        atb.LLM(first)


def test_a_file_without_its_suffix_and_with_its_own_alignment(small, tmp_path, monkeypatch):
    write = gguf.GGUFWriter.write_header_to_file
    monkeypatch.setattr(gguf.GGUFWriter, "write_header_to_file", lambda w: (w.add_custom_alignment(256), write(w)))
    assert_same_logits(tmp_path / "sha256-0123", save_gguf(tmp_path / "sha256-0123", small, "Q4_0"))


def test_rare_kinds_are_widened_with_a_warning_and_never_quantized_again(wide, path):
    model = save_gguf(path, wide, lambda name: "IQ3_S" if "ffn" in name else "Q4_K")
    with pytest.warns(UserWarning, match=r"widened to float32, and take 0\.8 MB, as IQ3_S has no packed form"):
        assert_same_logits(path, model)
    with refused("quantize: expected None, or it would round twice: IQ3_S"):
        atb.LLM(path, quantize="int8")


def test_experts_of_two_kinds_are_widened(save_model, path):
    model = save_gguf(path, save_model("mixtral", **SMALL, **EXPERTS)[1], lambda n: "Q4_0" if "up" in n else "Q8_0")
    with pytest.warns(UserWarning, match="the experts of a layer differ in kind"):
        assert_same_logits(path, model)


def test_the_weights_are_held_at_their_own_size_and_quantize_leaves_them(wide, path):
    save_gguf(path, wide, "Q4_K")
    llm = atb.LLM(path)
    plan = llm.decoder.step.setup([llm._example_batch(1), llm._pool.memory])
    assert sum(constant.nbytes for constant in plan._schedule.constants) < 1.15 * path.stat().st_size
    assert llm.decoder.kv_spec.dtype == torch.float16
    assert atb.LLM(path, quantize="int4").logits(PROMPT).equal(llm.logits(PROMPT))
    assert llm.generate([PROMPT, [5]], max_new_tokens=4)[0] == llm.generate([PROMPT], max_new_tokens=4)[0]


def test_floats_beside_codes_are_not_rounded(small, path):
    save_gguf(path, small, lambda name: "F32" if name == "output.weight" else "Q8_0")
    hidden = torch.randn(3, 64)
    assert atb.Decoder.load(path).head(hidden).equal(atb.Decoder.load(path, dtype="float32").head(hidden))


def test_an_adapter_on_permuted_codes(small, path, tmp_path):
    adapter, merged = save_adapter(tmp_path / "lora", save_gguf(path, small, "Q4_0"))
    logits = atb.LLM(path, dtype="float32", precision="exact").logits(PROMPT, lora=adapter)
    assert_close(logits, merged(torch.tensor([PROMPT])).logits[0], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "general.architecture: expected one of llama.*'mamba'"),
        ({"metadata": {"general.type": "adapter"}}, "general.type: expected a model, got 'adapter'"),
        ({"metadata": {f"tokenizer.ggml.{key}": x for key, x in UNMERGED.items()}}, "merges: expected those that make"),
        ({"own": {"block_count": None}}, "llama.block_count: expected a number above 0, got none"),
        ({"own": {"block_count": 1 << 30}}, "block_count: expected an integer of at most 4096"),
        ({"own": {"block_count": 1}}, "has a tensor 'blk.1"),
        ({"own": {"attention.head_count_kv": [2, 1]}}, "head_count_kv: expected one number for all layers"),
        ({"own": {"rope.dimension_count": 8}}, "rope.dimension_count: expected the head's size, 16, got 8"),
        ({"own": {"rope.scaling.type": "longrope"}}, "longrope"),
        ({"own": {"attention.causal": False}}, "llama.attention.causal': False is not supported"),
        ({"own": {"attn_logit_softcapping": 30.0}}, "attn_logit_softcapping': 30.0 is not supported"),
        ({"tensors": {"blk.0.attn_sinks.weight": np.ones(4, "f4")}}, "'blk.0.attn_sinks.weight', for which"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "no tensor model.layers.1.mlp.up_proj.weight"),
        ({"tensors": {"blk.1.ffn_up.weight": np.ones((96, 32), "f4")}}, r"up_proj.weight: expected shape \[96, 64\]"),
        ({"tensors": {"blk.1.ffn_up.weight": np.ones((96, 64), "i4")}}, "the kind I32 is not supported"),
        ({"tensors": {"rope_freqs.weight": np.ones(4, "f4")}}, r"rope_freqs.weight: expected shape \(8,\)"),
        ({"tensors": {"rope_freqs.weight": np.zeros(8, "f4")}}, "rope_freqs.weight: expected factors above 0"),
        (
            {"tensors": {"output_norm.weight": (quantized(np.ones(64, "f4"), "Q8_0"), gguf.GGMLQuantizationType.Q8_0)}},
            "got a quantized vector",
        ),
    ],
)
def test_refused_by_name(small, path, changes, message):
    save_gguf(path, small, **changes)
    with refused(message):
        atb.LLM(path)


def test_damage_to_a_header(small, path):
    save_gguf(path, small, "Q8_0")
    whole = path.read_bytes()
    shape = whole.index(b"output.weight", whole.index(b"output_norm.weight")) + len("output.weight") + 4
    damages = [
        (0, b"GGML", "its first bytes"),
        (4, struct.pack(">I", 3), "2 or 3, little-endian"),
        (8, struct.pack("<Q", 1 << 62), "the count of tensors"),
        (16, struct.pack("<Q", 1 << 62), "the count of metadata keys"),
        (24, struct.pack("<Q", 1 << 62), "its header runs to byte"),
        (shape - 4, struct.pack("<I", 1 << 31), "1 to 4 dimensions"),
        (shape, struct.pack("<Q", 65), "rows of whole Q8_0 blocks"),
        (shape + 8, struct.pack("<Q", 1 << 63), "'output.weight' ends at byte"),
        (shape + 16, struct.pack("<I", 999), "kind 999"),
        (shape + 20, struct.pack("<Q", 1 << 63), "'output.weight' ends at byte"),
        (shape + 20, struct.pack("<Q", 0), "overlaps another tensor"),
    ]
    for place, data, message in damages:
        path.write_bytes(whole[:place] + data + whole[place + len(data) :])
        with refused(f"my model.gguf: .*{message}"):
            atb.LLM(path)
    for size in (0, 3, 30, shape, len(whole) // 2, len(whole) - 33):
        path.write_bytes(whole[:size])
        with refused("my model.gguf: damaged or truncated"):
            atb.LLM(path)


def test_what_to_do_without_the_package_or_with_a_folder(small, path, monkeypatch):
    save_gguf(path, small)
    with refused("name a GGUF file itself, such as .*my model.gguf"):
        atb.LLM(path.parent)
    with refused("has no vocabulary; give the model token ids"):
        atb.LLM(path).generate("text")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with refused(r"atb-py\[gguf\]"):
        atb.LLM(path)
