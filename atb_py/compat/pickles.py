"""Keeps pickles loading, though they name a class by its module, and modules are private and may move."""

import sys
from collections.abc import Mapping
from enum import Enum
from types import ModuleType
from typing import Any

from atb_py.ops.base.enums import AttentionQuantType, AttentionScaleType
from atb_py.ops.base.param import Fields
from atb_py.tiling.base.spec import DType, TensorSpec

# The modules that pickles of version 0.1.0 name, where they no longer hold what it had there.
FORMER_MODULES = [
    f"atb_py.{package}.{module}"
    for package, modules in {
        "_compat": "builder enums graph_builder refused runtime",
        "functional": "_attention _experts _five _layers _shapes",
        "models": "_network",
        "ops": "_enums activation all_gather all_reduce all_to_all as_strided block_copy broadcast concat cumsum "
        "dynamic_ntk elewise fa_update fill gather gating group_topk layer_norm linear linear_parallel multinomial "
        "paged_attention reduce reduce_scatter reduce_scatter_v reshape_and_cache rms_norm rope self_attention slice "
        "softmax sort split topk_topp_sampling transpose unpad where",
        "tiling": "_spec",
    }.items()
    for module in modules.split()
]
_UNEXPORTED = {kind.__name__: kind for kind in (AttentionQuantType, AttentionScaleType, DType)}


def use_public_paths(names: Mapping[str, Any], prefix: str = "") -> None:
    """Makes new pickles name these Params, enums and specs, and the classes within them, as a user does."""
    kinds = {
        name: kind
        for name, kind in names.items()
        if isinstance(kind, type) and issubclass(kind, Fields | Enum | TensorSpec) and kind.__module__ != "atb_py"
    }
    for name, kind in kinds.items():
        kind.__module__, kind.__qualname__ = "atb_py", prefix + name
    for name, kind in kinds.items():
        use_public_paths(vars(kind), f"{prefix}{name}.")


def answer_former_paths(public: Mapping[str, Any]) -> None:
    """Lets old pickles find these names in the former modules."""
    names = {**public, **_UNEXPORTED}

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(name)
        return names[name]

    for path in FORMER_MODULES:
        vars(sys.modules.setdefault(path, ModuleType(path)))["__getattr__"] = find
