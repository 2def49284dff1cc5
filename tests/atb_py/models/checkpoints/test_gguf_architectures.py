"""Files that llama.cpp's converter wrote, against transformers' logits for the models that it was given."""

import contextlib
import gzip
import random
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import atb_py as atb
from atb_py.models.checkpoints.gguf import model as gguf_model
from atb_py.models.checkpoints.gguf.architectures.table import ARCHITECTURES
from atb_py.models.checkpoints.gguf.header import Header
from atb_py.models.checkpoints.gguf.model import GgufModel, local_header

from gguf_files import write_gguf
from helpers import refused

FILES = Path(__file__).parent / "made_by_llama_cpp"
LOGITS = load_file(FILES / "logits.safetensors")


@pytest.fixture
def converted(tmp_path):
    def converted(name, own=None, tensors=None):
        """With those keys of the architecture, and those tensors. None leaves one out."""
        path = tmp_path / f"{name}.gguf"
        path.write_bytes(gzip.decompress((FILES / f"{name}.gguf.gz").read_bytes()))
        if not own and not tensors:
            return path
        metadata = local_header(path).metadata
        architecture = metadata.pop("general.architecture")
        metadata |= {f"{architecture}.{key}": value for key, value in (own or {}).items()}
        found = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors}
        write_gguf(tmp_path / "edited.gguf", architecture, metadata, found | (tensors or {}))
        return tmp_path / "edited.gguf"

    return converted


def assert_same_logits(path, wanted):
    logits = atb.LLM(path, dtype="float32", precision="exact").logits(list(range(len(wanted))))
    assert_close(logits, wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())


@pytest.mark.filterwarnings("error:some weights are widened", "error:atb-py leaves out")
@pytest.mark.parametrize("name", [name for name in LOGITS if name != "deepseek2-v2"])
def test_it_is_the_model_that_was_converted(converted, name):
    assert_same_logits(converted(name), LOGITS[name])


def test_an_earlier_deepseek_with_whole_heads(converted):
    sizes = {"key_length": 40, "value_length": 16, "head_count_kv": 2, "key_length_mla": None, "value_length_mla": None}
    path = converted("deepseek2-v2", {f"attention.{key}": value for key, value in sizes.items()})
    with pytest.warns(UserWarning, match="reads its keys' projection transposed"):
        assert_same_logits(path, LOGITS["deepseek2-v2"])


def test_each_architecture_has_a_file_here_or_is_in_test_gguf():
    tested = {architecture for architecture in ARCHITECTURES if architecture in LOGITS}
    assert ARCHITECTURES.keys() - tested == {"llama", "qwen2", "qwen3", "qwen3moe"}


@pytest.fixture
def config_of(converted, monkeypatch):
    """For sizes that the tensors do not have."""
    monkeypatch.setattr(gguf_model, "define", lambda *_: None)
    return lambda *arguments: GgufModel(converted(*arguments)).config()


@pytest.mark.parametrize(("name", "width", "scalar"), [("gemma2", 4608, 144), ("gemma3", 5376, 168)])
def test_the_largest_gemmas_scale_their_queries_by_their_width(config_of, name, width, scalar):
    assert config_of(name, {"embedding_length": width, "attention.head_count": 32})["query_pre_attn_scalar"] == scalar


def test_what_an_earlier_file_leaves_out(config_of):
    ropes = config_of("gemma3", {"rope.freq_base_swa": None})["rope_parameters"]
    assert ropes["sliding_attention"] == {"rope_type": "default", "rope_theta": 10000}
    kinds = config_of("qwen35", {"attention.recurrent_layers": None, "full_attention_interval": 2})["layer_types"]
    assert kinds == ["linear_attention", "full_attention"]
    assert config_of("mistral3", {"attention.temperature_scale": None})["model_type"] == "mistral"


@pytest.mark.parametrize("name", ["phi3", "gemma4"])
def test_a_download_is_judged_without_its_tensors(converted, name):
    header = local_header(converted(name))
    assert GgufModel(Path("not here.gguf"), lambda _: header).config()["vocab_size"] == 24


@pytest.mark.parametrize(
    ("name", "own", "tensors", "message"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, {}, "gemma3.attn_logit_softcapping': 50.0 is not supported"),
        ("gemma3", {"attention.sliding_window_pattern": [True]}, {}, "an integer for each of 6 layers"),
        ("gemma4", {"feed_forward_length": [64, 32, 128, 128]}, {}, "one number for each kind of layer"),
        ("gemma4", {}, {"rope_freqs.weight": np.full(16, 2, "f4")}, "rope_freqs.weight: expected ones, then 1e30"),
        ("gpt-oss", {"rope.freq_base_swa": 10.0}, {}, "rope.freq_base_swa': 10.0 is not supported"),
        ("gpt-oss", {}, {"blk.1.ffn_up_exps.bias": None}, "has no tensor blk.1.ffn_up_exps.bias"),
        ("phi3", {}, {"rope_factors_short.weight": None}, "has no tensor rope_factors_short.weight"),
        ("granite", {"rope.scaling.finetuned": False}, {}, "rope.scaling.finetuned: expected True, got False"),
        ("olmo2-3", {"rope.scaling.yarn_attn_factor": 0.9}, {}, "yarn_attn_factor: expected YaRN's own, 1.27726"),
        ("glm4moe", {"rope.dimension_sections": [1, 1, 2, 0]}, {}, "rope.dimension_sections'.* is not supported"),
        ("deepseek2", {"attention.temperature_scale": 0.5}, {}, "temperature_scale': 0.5 is not supported"),
        ("deepseek2-v2", {"expert_gating_func": 2}, {}, "expert_gating_func: expected 1, got 2"),
        ("qwen35", {"ssm.state_size": 8}, {}, "its rows: expected 128, as the metadata has it, got 160"),
        ("qwen35", {}, {"blk.0.ffn_norm.weight": np.ones(32, "f4")}, "'blk.0.ffn_norm.weight', for which"),
    ],
)
def test_refused_by_name_and_from_the_header(converted, name, own, tensors, message):
    with refused(message):
        GgufModel(converted(name, own, tensors))


@pytest.mark.parametrize("name", ["gemma4", "gpt-oss", "phi3", "deepseek2", "qwen35moe", "qwen3next-earlier"])
def test_odd_keys_and_shapes_raise_nothing_but_atb_errors(converted, monkeypatch, name):
    monkeypatch.setattr(gguf_model, "define", lambda *_: None)  # it turns any failure into one
    path, pick, passed = converted(name), random.Random(0), 0
    whole = local_header(path)
    for _ in range(100):
        metadata, entries = dict(whole.metadata), dict(whole.entries)
        metadata[pick.choice(list(metadata))] = pick.choice([0, -1, 1, 3, 1 << 60, 0.5, np.nan, "a", [], [1, 2], ["a"]])
        entries.pop(pick.choice([*entries, *range(len(entries))]), None)
        with contextlib.suppress(atb.AtbError):
            passed += bool(GgufModel(path, {path: Header(metadata, entries)}.get).config())
    assert 0 < passed < 100
