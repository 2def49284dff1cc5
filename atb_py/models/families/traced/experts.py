"""Our side of transformers' interface for experts."""

from typing import Any

from torch import Tensor

from atb_py.models.families.traced.derived import Derived
from atb_py.models.stored import Stored
from atb_py.ops.experts.grouped_linear import grouped_linear


def install(module: Any) -> dict[str, Derived]:
    """Some families keep an expert with a row for each input. A product wants one for each output, as codes have."""
    if not (getattr(module, "is_transposed", False) and hasattr(module, "has_gate")):
        return {}
    weights = {name: getattr(module, name) for name in (_first(module), "down_proj")}
    return {f"{name}_rows": Derived(name, tuple(x.mT.shape), Stored.transposed) for name, x in weights.items()}


def experts(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """x [T, hidden], and each token's experts and their weights, [T, k]. The gate is the module's own."""
    activation = module._apply_gate if module.has_gate else module.act_fn
    parts = _project(module, "down_proj", activation(_project(module, _first(module), x, chosen)), chosen)
    if getattr(module, "has_post_expert_norm", False):
        parts = module._apply_post_expert_norm(parts.flatten(0, 1), chosen.flatten()).view(parts.shape)
    return (parts * weights.unsqueeze(2)).sum(1).to(x.dtype)


def _first(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def _project(module: Any, name: str, x: Tensor, chosen: Tensor) -> Tensor:
    weight = getattr(module, f"{name}_rows" if module.is_transposed else name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    y: Tensor = grouped_linear(x, weight, chosen, bias=bias)
    return y
