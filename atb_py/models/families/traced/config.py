"""A config.json as transformers' own config, and the class that transformers would load for it."""

import copy
import re
import reprlib
from collections.abc import Mapping
from itertools import repeat
from typing import Any

import transformers

from atb_py.errors import AtbError, expect
from atb_py.models.families.limits import MAX_COUNT, MAX_LENGTH, MAX_WIDTH, binding_window, refuse_unimplemented
from atb_py.models.families.rope_keys import with_base_kept

_LIMITS = {
    re.compile(
        r"^(n|num)_.*(layer|head|expert)s?$|^(head_dim|depth|num_labels|attention_types|(en|de)coder_layers)$"
    ): MAX_COUNT,
    re.compile(r"(vocab|hidden|intermediate)_size$|^(n_embd|n_inner|d_model)$"): MAX_WIDTH,
    re.compile(r"position_embeddings$|^(n_positions|max_seq_len|sliding_window)$"): MAX_LENGTH,
}
# They would have transformers load code or kernels, or they tell how weights are stored, which is our matter.
_WITHHELD = ("auto_map", "quantization_config", "attn_implementation", "_attn_implementation", "experts_implementation")
_RECORDS = ("output_attentions", "output_hidden_states", "output_router_logits")


def parse(raw: Mapping[str, Any]) -> Any:
    family = raw.get("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise AtbError(f"transformers {transformers.__version__} does not define it, and no checkpoint's code is run")
    _check_limits("", raw)
    config = transformers.CONFIG_MAPPING[family].from_dict(_cleaned(raw))
    if config.is_encoder_decoder:
        raise AtbError("it has an encoder")
    text = config.get_text_config()
    given = raw["text_config"] if text is not config and isinstance(raw.get("text_config"), Mapping) else raw
    unknown = {key: value for key, value in given.items() if not _is_known(text, key)}
    refuse_unimplemented(unknown)
    window = binding_window(unknown, getattr(text, "max_position_embeddings", MAX_LENGTH))
    expect(not window, "sliding_window", "none, as the family has no such key", reprlib.repr(window))
    if getattr(text, "use_bidirectional_attention", None) == "vision":  # within images, of which there are none
        text.use_bidirectional_attention = None
    if getattr(config, "tie_word_embeddings", False):  # a wrapper may say so for its text model, which we run alone
        text.tie_word_embeddings = True
    for part in (config, text):
        part.return_dict = True
        for name in (name for name in _RECORDS if getattr(part, name, False)):
            setattr(part, name, False)
    return config


def model_class(config: Any) -> Any:
    """A multimodal model runs as it would without images, so its other towers never reach the graph."""
    for classes in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if type(config) in classes:
            return classes[type(config)]
    raise AtbError("it is no causal language model")


def _cleaned(raw: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in with_base_kept(raw).items() if key not in _WITHHELD}
    return {key: _cleaned(value) if isinstance(value, Mapping) else copy.copy(value) for key, value in kept.items()}


def _check_limits(key: str, value: Any) -> None:
    """Before transformers makes a list with an item for each layer."""
    if isinstance(value, Mapping | list):
        for inner, item in value.items() if isinstance(value, Mapping) else zip(repeat(key), value):
            _check_limits(str(inner), item)
    elif isinstance(value, int | float):
        for most in (most for pattern, most in _LIMITS.items() if pattern.search(key)):
            expect(value <= most, key, f"at most {most}", reprlib.repr(value))


def _is_known(config: Any, key: str) -> bool:
    """Whether the family declares it, or has moved it among its rope's parameters."""
    kind = type(config)
    return hasattr(kind, key) or key in kind.attribute_map or key in (getattr(config, "rope_parameters", None) or ())
