"""Which definition runs a config."""

import reprlib
from collections.abc import Mapping
from typing import Any

from atb_py.errors import expect, naming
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
        known = isinstance(family, str) and family in WRITTEN
        expect(known, "model_type", f"one of {', '.join(WRITTEN)}", reprlib.repr(family))
        _check_architectures(raw)
    return Written(WRITTEN[str(family)].parse(raw, origin))


def _check_architectures(raw: Mapping[str, Any]) -> None:
    """transformers goes by model_type alone. The name tells only whether the weights were trained to write."""
    names = raw.get("architectures") or []
    expect(isinstance(names, list | tuple), "architectures", "a list of names", reprlib.repr(names))
    for name in names:
        writes = str(name).endswith(("CausalLM", "Model", "ConditionalGeneration"))
        expect(writes, "architectures", f"the causal language model of {raw['model_type']}", repr(name)[:200])
