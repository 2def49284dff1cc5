"""A GGUF file's metadata, as the config.json that it was converted from."""

import reprlib
from collections.abc import Mapping
from typing import Any

from atb_py.errors import AtbError, expect
from atb_py.tiling.base.spec import Shape

# llama.cpp counts mistral and mixtral as llama.
_FAMILIES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}

_NEEDED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OPTIONAL = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.type": "rope_type",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
# Keys that change what a model computes, and the values of them that we compute.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "expert_gating_func": (1,),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "tensor_data_layout": ("Meta AI original pth",),
}
_HEAD_SIZES = ("attention.value_length", "rope.dimension_count")
_IDLE = ("vocab_size", "pooling_type", "rope.scaling.finetuned")


def architecture_of(metadata: Mapping[str, Any]) -> str:
    name, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    known = isinstance(name, str) and name in _FAMILIES
    expect(known, "general.architecture", f"one of {', '.join(_FAMILIES)}", reprlib.repr(name))
    expect(kind == "model", "general.type", "a model", reprlib.repr(kind))
    return str(name)


def config_of(metadata: Mapping[str, Any], shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """Biases, a tied head and the vocabulary's size are told by the tensors alone."""
    architecture = architecture_of(metadata)
    prefix = f"{architecture}."
    given = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    _check_keys(prefix, given)
    if "token_embd.weight" not in shapes:
        raise AtbError("has no tensor token_embd.weight")
    config = {name: given[key] for key, name in (_NEEDED | _OPTIONAL).items() if given.get(key) or key in _NEEDED}
    head_size = config.get("head_dim") or config["hidden_size"] // max(config["num_attention_heads"], 1)
    for key in _HEAD_SIZES:
        expect(given.get(key, head_size) == head_size, prefix + key, f"the head's size, {head_size}", given.get(key))
    family = _FAMILIES[architecture]
    if "sliding_window" in config:
        expect(family == "llama", f"{prefix}attention.sliding_window", "none, as no key names its layers", "one")
        family = "mistral"
    if architecture == "llama" and "num_experts" in config:
        family = "mixtral"
    if "num_experts" in config:
        expect("num_experts_per_tok" in config, f"{prefix}expert_used_count", "a count", "none")
    return {
        "model_type": family,
        "vocab_size": shapes["token_embd.weight"][0],
        "num_key_value_heads": None,
        "head_dim": head_size,
        "sliding_window": None,
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": "blk.0.attn_q.bias" in shapes,
        "mlp_bias": "blk.0.ffn_up.bias" in shapes,
        "norm_topk_prob": True,  # llama.cpp always does, and so the file does not say
        "rope_parameters": _rope(given),
        **config,
    }


def _check_keys(prefix: str, given: Mapping[str, Any]) -> None:
    for key in _NEEDED:
        expect(key in given, prefix + key, "a number", "none")
    for key, value in given.items():
        if key in _NEEDED or key in _OPTIONAL or key in _HEAD_SIZES:
            expect(type(value) in (int, float), prefix + key, "one number for all layers", reprlib.repr(value))
        elif key not in _ROPE and key not in _IDLE and value not in _IMPLEMENTED.get(key, ()):
            raise AtbError(f"{(prefix + key)[:100]!r}: {reprlib.repr(value)} is not supported")


def _rope(given: Mapping[str, Any]) -> dict[str, Any]:
    """As in llama.cpp, a factor with no type is linear, and one of 0 is none."""
    rope = {"rope_theta": 10000.0} | {name: given[key] for key, name in _ROPE.items() if given.get(key)}
    kind = rope.setdefault("rope_type", "linear")
    expect(kind in ("none", "linear", "yarn"), "rope.scaling.type", "none, linear or yarn", reprlib.repr(kind))
    return rope if kind != "none" and "factor" in rope else {"rope_theta": rope["rope_theta"]}
