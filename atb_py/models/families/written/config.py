"""A model's config.json, in any of its spellings, as the few numbers that the decoder needs."""

import reprlib
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from atb_py.errors import expect, naming
from atb_py.models.families.limits import MAX_COUNT, MAX_LENGTH, MAX_WIDTH, binding_window, refuse_unimplemented
from atb_py.models.families.rope_keys import with_base_kept
from atb_py.models.families.written.rope import RopeConfig, is_written, rope_fields
from atb_py.ops.base.param import validating

_NULL_IS_A_VALUE = ("sliding_window", "num_key_value_heads")  # of other keys, it means the default

Count = Annotated[int, Field(gt=0, le=MAX_COUNT)]
Width = Annotated[int, Field(gt=0, le=MAX_WIDTH)]
Length = Annotated[int, Field(gt=0, le=MAX_LENGTH)]
Epsilon = Annotated[float, Field(ge=0, le=MAX_LENGTH)]
LayerTypes = tuple[Literal["full_attention", "sliding_attention"], ...] | None


class Mixture(NamedTuple):
    experts: int
    chosen: int
    width: int
    normalizes: bool  # the weights, over the chosen experts
    saved_as: tuple[str, str, str, str]  # what files call the block, and an expert's gate, up and down


class ModelConfig(BaseModel):
    """A family adds its own keys, gives what it assumes where its config is silent, and says what differs."""

    model_config = ConfigDict(allow_inf_nan=False, frozen=True, defer_build=True, protected_namespaces=())

    default_theta: ClassVar[float] = 10000.0
    qk_norm: ClassVar[bool] = False

    model_type: str
    vocab_size: Width
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Length
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool = False
    rope: RopeConfig

    def has_bias(self, projection: str) -> bool:
        return False

    def window(self, layer: int) -> int | None:
        return None

    def mixture(self, layer: int) -> Mixture | None:
        return None

    @staticmethod
    def covers(raw: Mapping[str, Any]) -> bool:
        """Rarer activations and ropes are left to transformers' definition."""
        return raw.get("hidden_act") in (None, "silu", "swish") and is_written(raw)

    @classmethod
    def parse(cls, raw: Mapping[str, Any], origin: str) -> Self:
        raw = with_base_kept(raw)
        with naming(origin):
            refuse_unimplemented(raw)
            fields = {name: value for name, value in raw.items() if value is not None or name in _NULL_IS_A_VALUE}
            fields.setdefault("max_position_embeddings", cls.model_fields["max_position_embeddings"].default)
            fields["rope"] = rope_fields(fields, cls.default_theta)
            if "num_local_experts" in fields:
                fields["num_experts"] = fields["num_local_experts"]
        with validating(origin):
            config = cls.model_validate(fields)
        with naming(origin):
            config._check_counts()
        if "sliding_window" not in cls.model_fields and (window := binding_window(raw, config.context_length)):
            ignored = f"sliding_window: {reprlib.repr(window)} changes nothing, as {config.model_type} has no window"
            warnings.warn(f"config.json: {ignored}", stacklevel=2)
        return config

    def _check_counts(self) -> None:
        heads, layers = self.num_attention_heads, range(self.num_hidden_layers)
        expect(heads % self.kv_heads == 0, "num_key_value_heads", f"a divisor of {heads}", self.kv_heads)
        size, divisors = self.head_size, self.rope.divisors
        expect(0 < size <= MAX_COUNT and size % 2 == 0, "the size of a head", f"an even one, up to {MAX_COUNT}", size)
        if divisors:
            expect(len(divisors) == size // 2, "the rope's divisors", size // 2, len(divisors))
        types = len(getattr(self, "layer_types", None) or layers)
        expect(types >= len(layers), "layer_types", f"one for each of the {len(layers)} layers", types)
        for experts, chosen, *_ in set(filter(None, map(self.mixture, layers))):
            expect(chosen <= experts, "num_experts_per_tok", f"at most the {experts} experts", chosen)

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def context_length(self) -> int:
        stretch = self.rope.factor if self.rope.rope_type == "yarn" else 0
        stretched = min(int(self.rope.original_max_position_embeddings * stretch), MAX_LENGTH)
        return max(self.max_position_embeddings, stretched)
