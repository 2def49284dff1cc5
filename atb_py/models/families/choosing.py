"""Which definition runs a config."""

import copy
import reprlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from atb_py.errors import AtbError, expect, naming, one_line
from atb_py.models.families.definition import Definition
from atb_py.models.families.llama import Llama
from atb_py.models.families.mistral import Mistral
from atb_py.models.families.mixtral import Mixtral
from atb_py.models.families.qwen2 import Qwen2
from atb_py.models.families.qwen3 import Qwen3
from atb_py.models.families.qwen3_moe import Qwen3Moe
from atb_py.models.families.written.config import ModelConfig
from atb_py.models.families.written.definition import Written

WRITTEN: dict[str, type[ModelConfig]] = {
    "llama": Llama,
    "mistral": Mistral,
    "ministral": Mistral,  # transformers' name for a mistral that has layer_types
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}


def define(raw: Mapping[str, Any], origin: str) -> Definition:
    """Refuses a model that cannot be run right, from its config alone."""
    family = raw.get("model_type")
    with naming(origin):
        expect(isinstance(family, str), "model_type", "the name of a family", reprlib.repr(family))
        _check_architectures(raw)
    if (written := WRITTEN.get(str(family))) and written.covers(raw):
        return Written(written.parse(raw, origin))
    with naming(origin):
        return _traced(_Frozen(raw))


class _Frozen(dict[str, Any]):
    """A config is judged before its weights are fetched, and again when they are read."""

    def __init__(self, raw: Mapping[str, Any]) -> None:
        super().__init__(copy.deepcopy(dict(raw)))

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self["model_type"])


@lru_cache(2)
def _traced(raw: _Frozen) -> Definition:
    from atb_py.models.families.traced.definition import FromTransformers  # transformers' models take seconds to import

    try:
        return FromTransformers(raw)
    except Exception as error:  # transformers' code fails in any way, on a bad config or on our stand-ins
        is_name = isinstance(error, KeyError) and error.args and " " not in str(error.args[0]).strip()
        reason = f"transformers knows no {error}" if is_name else error
        raise AtbError(f"model_type {raw['model_type'][:100]!r} cannot be run: {one_line(reason)}") from error


def _check_architectures(raw: Mapping[str, Any]) -> None:
    """transformers goes by model_type alone. The name tells only whether the weights were trained to write."""
    names = raw.get("architectures") or []
    expect(isinstance(names, list | tuple), "architectures", "a list of names", reprlib.repr(names))
    for name in names:
        writes = str(name).endswith(("CausalLM", "Model", "ConditionalGeneration", "Decoder"))
        expect(
            writes,
            "architectures",
            f"the causal language model of {one_line(raw['model_type'], 100)}",
            repr(name)[:200],
        )
