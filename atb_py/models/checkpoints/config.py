"""A model's config.json, in any of its spellings, as the few numbers that the decoder needs."""

import reprlib
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt

from atb_py.errors import AtbError, expect, naming
from atb_py.models.checkpoints.rope import RopeConfig
from atb_py.models.checkpoints.schemes.methods import scheme_of
from atb_py.ops.base.param import validating

# What each family assumes where its config is silent.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": _MISTRAL,
    "ministral": {**_MISTRAL, "family": "mistral"},  # transformers' name for a mistral that has layer_types
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
    "mixtral": {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "default_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
    "qwen3_moe": {
        **_QWEN,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}

# Options that change what a model computes, and the values of them that we compute.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization": (),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
    "use_mrope": (False,),
    "mrope_section": (),
    "llama_4_scaling_beta": (),
    "full_attention": (),  # a rope of its own for each kind of layer
    "sliding_attention": (),
}
_IDLE_ROPE_KEYS = {"type", "finetuned"}
_NULL_IS_A_VALUE = ("sliding_window", "num_key_value_heads")  # of other keys, it means the default

# Far above any real model, and low enough that nothing is slow to refuse.
_Count = Annotated[int, Field(gt=0, le=4096)]
_Width = Annotated[int, Field(gt=0, le=1 << 24)]


class ModelConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, frozen=True, defer_build=True, protected_namespaces=())

    model_type: str
    vocab_size: _Width
    hidden_size: _Width
    intermediate_size: _Width
    num_hidden_layers: _Count
    num_attention_heads: _Count
    num_key_value_heads: _Count | None = None
    head_dim: _Count | None = None
    max_position_embeddings: Annotated[int, Field(gt=0, le=1 << 31)]
    rms_norm_eps: NonNegativeFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    rope: RopeConfig
    num_experts: Annotated[int, Field(ge=0, le=4096)] = 0
    num_experts_per_tok: PositiveInt = 1
    moe_intermediate_size: _Width | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] | None = None

    @classmethod
    def parse(cls, raw: Mapping[str, Any], origin: str = "config.json") -> Self:
        expect(isinstance(raw, Mapping), "config", "a mapping", type(raw).__name__)
        with naming(origin):
            _check_family(raw)
            _refuse_unimplemented(raw)
            scheme_of(raw)
            given = {name: value for name, value in raw.items() if value is not None or name in _NULL_IS_A_VALUE}
            fields = {**_DEFAULTS[raw["model_type"]], **given}
            fields["model_type"] = _DEFAULTS[raw["model_type"]].get("family", raw["model_type"])
            fields["rope"] = _rope_fields(fields)
            fields["num_experts"] = fields.get("num_local_experts", fields.get("num_experts", 0))
            if fields["model_type"] not in ("mistral", "mixtral") and not fields.get("use_sliding_window"):
                fields["sliding_window"] = None  # idle, and so often 0 or -1
        with validating(origin):
            config = cls.model_validate(fields)
        with naming(origin):
            heads, layers = config.num_attention_heads, config.num_hidden_layers
            expect(heads % config.kv_heads == 0, "num_key_value_heads", f"a divisor of {heads}", config.kv_heads)
            types = len(config.layer_types or range(layers))
            expect(types >= layers, "layer_types", f"one for each of the {layers} layers", types)
            experts, chosen = config.num_experts, config.num_experts_per_tok
            expect(chosen <= experts or not experts, "num_experts_per_tok", f"at most the {experts} experts", chosen)
        return config

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def context_length(self) -> int:
        stretch = self.rope.factor if self.rope.rope_type == "yarn" else None
        return max(self.max_position_embeddings, int(self.rope.original_max_position_embeddings * (stretch or 0)))

    @property
    def qk_norm(self) -> bool:
        return self.model_type in ("qwen3", "qwen3_moe")

    @property
    def expert_size(self) -> int:
        return (self.model_type == "qwen3_moe" and self.moe_intermediate_size) or self.intermediate_size

    @property
    def normalizes_routing(self) -> bool:
        return self.norm_topk_prob or self.model_type == "mixtral"

    def has_experts(self, layer: int) -> bool:
        if self.model_type != "qwen3_moe":
            return self.model_type == "mixtral"
        sparse = (layer + 1) % self.decoder_sparse_step == 0 and layer not in (self.mlp_only_layers or ())
        return sparse and self.num_experts > 0

    def has_bias(self, projection: str) -> bool:
        if projection in ("gate", "up", "down"):
            return self.mlp_bias and self.model_type == "llama"
        if self.model_type == "qwen2":
            return projection != "o"
        return self.attention_bias and self.model_type not in ("mistral", "mixtral")

    def window(self, layer: int) -> int | None:
        if self.model_type == "mixtral" or (self.model_type == "qwen3_moe" and self.use_sliding_window):
            return self.sliding_window
        if self.model_type == "llama" or (self.model_type != "mistral" and not self.use_sliding_window):
            return None
        if self.layer_types:
            return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None
        return self.sliding_window if self.model_type == "mistral" or layer >= self.max_window_layers else None


def _check_family(raw: Mapping[str, Any]) -> None:
    family, names = raw.get("model_type"), raw.get("architectures") or []
    known = isinstance(family, str) and family in _DEFAULTS
    expect(known, "model_type", f"one of {', '.join(_DEFAULTS)}", reprlib.repr(family))
    expect(isinstance(names, list | tuple), "architectures", "a list of names", reprlib.repr(names))
    for name in names:
        # transformers goes by model_type alone. The name tells only whether the weights were trained to write.
        writes = str(name).endswith(("CausalLM", "Model"))
        expect(writes, "architectures", f"the causal language model of {family}", repr(name)[:200])


def _refuse_unimplemented(raw: Mapping[str, Any]) -> None:
    for name, values in _IMPLEMENTED.items():
        if raw.get(name) is not None and raw[name] not in values:
            shown = "a checkpoint quantized by MLX" if name == "quantization" else reprlib.repr(raw[name])
            raise AtbError(f"{name}: {shown} is not supported")


def _rope_fields(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Older configs have rope_theta and rope_scaling, and call rope_type `type`; newer ones have rope_parameters."""
    older, newer = raw.get("rope_scaling") or {}, raw.get("rope_parameters") or {}
    for name, given in (("rope_scaling", older), ("rope_parameters", newer)):
        expect(isinstance(given, Mapping), name, "an object", reprlib.repr(given))
    fields = {name: value for name, value in (older or newer).items() if value is not None}
    _refuse_unimplemented(fields)
    for name in fields.keys() - RopeConfig.model_fields.keys() - _IMPLEMENTED.keys() - _IDLE_ROPE_KEYS:
        warnings.warn(f"config.json: the rope's key {name!r} is unknown, and changes nothing", stacklevel=2)
    fields.setdefault("rope_type", fields.get("type", "default"))
    for theta in (raw.get("rope_theta"), newer.get("rope_theta"), raw.get("default_theta")):
        if theta is not None:
            fields.setdefault("rope_theta", theta)
    fields.setdefault("original_max_position_embeddings", raw["max_position_embeddings"])
    if raw.get("original_max_position_embeddings"):
        fields["original_max_position_embeddings"] = raw["original_max_position_embeddings"]
    if fields["rope_type"] == "yarn" and "factor" not in fields:
        with suppress(ArithmeticError, TypeError):  # validation names the length that is no number
            fields["factor"] = raw["max_position_embeddings"] / fields["original_max_position_embeddings"]
    return fields
