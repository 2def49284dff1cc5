"""For each reader of files: small valid samples, a way to damage one, and what must hold if it still loads."""

import gzip
import json
import shutil
import warnings
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch
from tokenizers import pre_tokenizers

import atb_py as atb
from atb_py.models import decoder
from atb_py.models.checkpoints import patterns
from atb_py.models.checkpoints.gguf.model import local_header
from atb_py.models.families.rope_keys import with_base_kept
from atb_py.models.stored import Stored, Tensors

from adapters import save_adapter
from damage import ENDLESS, damage_bytes, damage_gguf, damage_json, damage_safetensors
from gguf_files import save_gguf
from quantized_folders import compressed, fp8_blocks, random_words, save_mxfp4, save_quantized, shuffled
from tiny_models import logits_of, random_model, small_config

PROMPT = list(range(3, 20))
CONVERTED = Path(__file__).parents[1] / "atb_py/models/checkpoints/made_by_llama_cpp"
MAX_MESSAGE = 1500

# A model that loads may still be unable to take the prompt, or have weights that are no numbers.
_ONCE_LOADED = ("the prompt's tokens exceed", "prompt: ", f"{len(PROMPT)} prompt tokens", "the chat template failed")

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
_ROPES = [_YARN, _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}]
_CONFIG_KEYS = {
    "rope_scaling": [*_ROPES, {"type": "linear", "factor": 2.0}],
    **{key: [0.5, 2.0] for key in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor")},
    "partial_rotary_factor": [0.5],
    "hidden_act": ["gelu"],
    "original_max_position_embeddings": [16],
    "sliding_window": [4],
    "use_sliding_window": [True],
    "max_window_layers": [0],
    "layer_types": [["sliding_attention"], ["full_attention", "sliding_attention"]],
    "tie_word_embeddings": [True],
    "num_labels": [10**9],
}
_FOLDER_KEYS = {"eos_token_id": [5, [5, 6]], "transformers_weights": ["model.safetensors"], "text_config": [{}]}
_SCHEME_KEYS = {
    "bits": [4, 8],
    "group_size": [-1, 16, 32, 64],
    "desc_act": [True, False],
    "zero_point": [False],
    "checkpoint_format": ["gptq_v2"],
    "dynamic": [{".*mlp": {"bits": 8}}, {ENDLESS: {}}],
    "ignore": [["re:.*mlp"], [f"re:{ENDLESS}"]],
    "strategy": ["tensor", "channel", "group", "block"],
    "block_structure": [[32, 32], [1, 32]],
    "weight_block_size": [[32, 32], [33, 33]],
    "quant_method": ["gptq", "awq", "fp8", "mxfp4"],
}
_ADAPTER_KEYS = {
    "rank_pattern": [{"q_proj": 4}, {ENDLESS: 4}],
    "alpha_pattern": [{"q_proj": 9}, {"q_proj": 1e300}],
    "exclude_modules": [["q_proj"], ".*mlp.*"],
    "layers_to_transform": [0, [0]],
    "use_rslora": [True],
    "init_lora_weights": ["gaussian"],
    "revision": ["main"],
}
_GGUF_KEYS = [
    *(f"rope.scaling.{key}" for key in ("type", "factor", "original_context_length", "yarn_beta_fast")),
    *("rope.dimension_count", "attention.sliding_window", "nextn_predict_layers", "expert_count"),
]
_TOKENIZER_KEYS = [f"ggml.{key}" for key in ("scores", "unknown_token_id", "add_eos_token", "add_space_prefix")]
_GROUPS = {"strategy": "group", "group_size": 32}
_SCHEMES = {
    "gptq": partial(random_words, "gptq", 4, 32),
    "gptq in order": partial(random_words, "gptq", 8, 32, shuffled),
    "awq": partial(random_words, "awq", 4, 32),
    "words": partial(compressed, "pack-quantized", num_bits=4, symmetric=False, **_GROUPS),
    "bytes": partial(compressed, "int-quantized", num_bits=8, symmetric=False, strategy="channel"),
    "floats": partial(compressed, "float-quantized", type="float", strategy="block", block_structure=[32, 32]),
    "halves": partial(compressed, "mxfp4-pack-quantized", num_bits=4, type="float", scale_dtype=torch.uint8, **_GROUPS),
    "fp8": lambda: ({"quant_method": "fp8", "weight_block_size": [32, 32]}, fp8_blocks),
}


@cache
def _model(family, **sizes):
    own = {"moe_intermediate_size": 32} if family == "qwen3_moe" else {}
    return random_model(small_config(family, **{"num_hidden_layers": 1} | own | sizes))


def _vocabulary(kind):
    tokens = ["<unk>", "<s>", "</s>", "ab", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    keys = {"model": kind, "pre": "qwen2", "tokens": tokens, "token_type": [2, 3, 3] + [1] * 257, "merges": ["a b"]}
    keys |= {"bos_token_id": 1, "eos_token_id": 2, "scores": [-float(i) for i in range(260)]}
    template = {"tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}"}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def _load(path):
    return atb.LLM(path, dtype="float32", precision="exact", kv_cache_bytes=1 << 20)


def _assert_same(ours, theirs):
    """Damaged weights may overflow, which two ways of adding do differently."""
    if (largest := theirs.abs().max().item()) < 1e4:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-2 * largest)


def _assert_packed_right(path):
    """Against the same weights as torch dequantizes them, which no native code reads."""

    def widened(*arguments, read=decoder.stored_tensors):
        found = read(*arguments)
        floats = {n: Stored(x.shape, torch.float32, x.tensor, widened="-") for n, x in found.items() if x.is_quantized}
        return Tensors(found | floats)

    ours = _load(path).logits(PROMPT)
    with mock.patch.object(decoder, "stored_tensors", widened):
        _assert_same(ours, _load(path).logits(PROMPT))


class Readers:
    """Each public method damages a copy of a sample, and loads it. `root` keeps the samples, which are made once."""

    def __init__(self, root):
        self._root, self.case = root, root / "case"

    def outcome(self, reader, pick):
        """None if it loads, or else the refusal. Anything else is raised."""
        offline = mock.patch("huggingface_hub.model_info", side_effect=OSError)  # a damaged path may look like a name
        impatient = mock.patch.object(patterns, "_SECONDS", 0.2)
        try:
            with offline, impatient, warnings.catch_warnings(action="ignore"):
                getattr(self, reader)(pick)
        except atb.AtbError as error:
            message = str(error)
        else:
            return None
        assert message.isprintable(), ascii(message)
        assert len(message) < MAX_MESSAGE, message[:MAX_MESSAGE]
        assert str(self.case) in message or message.startswith(_ONCE_LOADED), message
        return message

    def _sample(self, name, save):
        if not (folder := self._root / name).exists():
            folder.mkdir()
            with torch.random.fork_rng():
                torch.manual_seed(0)
                save(folder)
        return folder

    def _copy(self, name, save):
        shutil.rmtree(self.case, ignore_errors=True)
        return shutil.copytree(self._sample(name, save), self.case)

    def _config(self, pick, family):
        folder = self._copy(family, _model(family).save_pretrained)
        damage_json(pick, folder / "config.json", _CONFIG_KEYS)
        ours, model = _load(folder).logits(PROMPT), _model(family)
        raw = dict(with_base_kept(json.loads((folder / "config.json").read_text())))
        raw.pop("num_labels", None)  # transformers would name each
        try:
            config = model.config.from_dict(raw)
            theirs = logits_of(model.from_pretrained(folder, config=config, attn_implementation="eager"), PROMPT)
        except Exception:  # it takes fewer spellings than we do
            return
        _assert_same(ours, theirs)

    def written_config(self, pick):
        self._config(pick, pick.choice(["llama", "mistral", "mixtral", "qwen2", "qwen3_moe"]))

    def traced_config(self, pick):
        self._config(pick, pick.choice(["olmo2", "gpt2", "gemma2", "deepseek_v3", "phi3", "gpt_oss", "mpt"]))

    def folder(self, pick):
        folder = self._copy("shards", partial(_model("llama").save_pretrained, max_shard_size="100KB"))
        path = folder / pick.choice(["generation_config.json", "model.safetensors.index.json", "config.json"])
        if pick.random() < 0.2:
            damage_bytes(pick, path, path.stat().st_size)
        else:
            damage_json(pick, path, _FOLDER_KEYS)
        llm = _load(folder)
        llm.generate([PROMPT], max_new_tokens=2)
        if path.name != "config.json":
            _assert_same(llm.logits(PROMPT), logits_of(_model("llama"), PROMPT))

    def float_tensors(self, pick, families=("llama", "mixtral")):
        family, tied = pick.choice(families), pick.choice([False, True])
        folder = self._copy(family, _model(family).save_pretrained)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": tied}))
        damage_safetensors(pick, folder / "model.safetensors")
        _load(folder).logits(PROMPT)

    def traced_tensors(self, pick):
        self.float_tensors(pick, ("gpt_neox", "qwen2_moe", "deepseek_v3"))

    def _quantized(self, pick):
        scheme, family = pick.choice([*_SCHEMES, "mxfp4"]), pick.choice(["llama", "llama", "mixtral"])
        if scheme == "mxfp4":
            return self._copy(scheme, save_mxfp4)
        source = self._sample(family, _model(family).save_pretrained)
        return self._copy(f"{family} {scheme}", lambda folder: save_quantized(source, folder, *_SCHEMES[scheme]()))

    def quantization_config(self, pick):
        path = self._quantized(pick) / "config.json"
        config = json.loads(path.read_text())
        path.write_text(json.dumps(config["quantization_config"]))
        damage_json(pick, path, _SCHEME_KEYS)
        path.write_text(json.dumps(config | {"quantization_config": json.loads(path.read_text())}))
        _assert_packed_right(self.case)

    def quantized_tensors(self, pick):
        damage_safetensors(pick, self._quantized(pick) / "model.safetensors")
        _assert_packed_right(self.case)

    def adapter(self, pick):
        base = self._sample("llama", _model("llama").save_pretrained)
        folder = self._copy("lora", partial(save_adapter, model=_model("llama"), base_model_name_or_path=str(base)))
        if pick.random() < 0.5:
            damage_json(pick, folder / "adapter_config.json", _ADAPTER_KEYS)
        else:
            damage_safetensors(pick, folder / "adapter_model.safetensors")
        llm = _load(folder)
        largest = max(x.abs().max() for pair in llm._adapters.default.matrices.values() for x in pair)
        assert llm.logits(PROMPT).isfinite().all() or largest > 1e9  # whose products overflow

    def _gguf(self, pick):
        family, kinds = pick.choice([("llama", "Q4_0"), ("qwen3_moe", "Q5_1"), ("mixtral", "Q8_0"), ("qwen3", "Q4_K")])
        model = _model(family, **{"hidden_size": 256, "intermediate_size": 256, "head_dim": 64} if "K" in kinds else {})
        return self._copy(kinds, lambda folder: save_gguf(folder / "m.gguf", model, kinds)) / "m.gguf"

    def gguf_tensors(self, pick):
        damage_gguf(pick, path := self._gguf(pick))
        _assert_packed_right(path)

    def gguf_keys(self, pick):
        path = self._gguf(pick)
        damage_gguf(pick, path, f"{local_header(path).metadata['general.architecture']}.", _GGUF_KEYS)
        _load(path).logits(PROMPT)

    def gguf_architectures(self, pick):
        packed = pick.choice(sorted(CONVERTED.glob("*.gz")))
        folder = self._copy(packed.stem, lambda to: (to / "m.gguf").write_bytes(gzip.decompress(packed.read_bytes())))
        own = f"{local_header(path := folder / 'm.gguf').metadata['general.architecture']}."
        damage_gguf(pick, path, pick.choice(["", own]), _GGUF_KEYS)
        _load(path).logits(PROMPT)

    def gguf_parts(self, pick):
        folder = self._copy("parts", lambda to: save_gguf(to / "m.gguf", _model("llama"), "Q8_0", split_max_tensors=5))
        first, *_ = parts = sorted(folder.iterdir())
        damage_gguf(pick, pick.choice(parts), pick.choice(["", "split."]))
        _assert_packed_right(first)

    def gguf_vocabulary(self, pick):
        kind = pick.choice(["gpt2", "llama", "gemma4"])
        folder = self._copy(
            f"{kind} text", lambda to: save_gguf(to / "m.gguf", _model("llama"), metadata=_vocabulary(kind))
        )
        damage_gguf(pick, folder / "m.gguf", "tokenizer.", _TOKENIZER_KEYS)
        "".join(_load(folder / "m.gguf").stream([{"role": "user", "content": "abc </s> é"}], max_new_tokens=3))


NAMES = [name for name in vars(Readers) if not name.startswith("_") and name != "outcome"]
