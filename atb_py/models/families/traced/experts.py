"""Our side of transformers' interface for experts."""

from typing import Any

from torch import Tensor

from atb_py.errors import AtbError
from atb_py.ops.experts.grouped_linear import grouped_linear


def experts(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """x [T, hidden], and each token's experts and their weights, [T, k]. The gate is the module's own."""
    if getattr(module, "has_post_expert_norm", False):
        raise AtbError("its experts have norms of their own")
    if module.has_gate:
        inner = module._apply_gate(_project(module, "gate_up_proj", x, chosen))
    else:
        inner = module.act_fn(_project(module, "up_proj", x, chosen))
    parts = _project(module, "down_proj", inner, chosen)
    return (parts * weights.unsqueeze(2)).sum(1).to(x.dtype)


def _project(module: Any, name: str, x: Tensor, chosen: Tensor) -> Tensor:
    weight = getattr(module, name)
    y: Tensor = grouped_linear(x, weight.mT if module.is_transposed else weight, chosen)
    return y + getattr(module, f"{name}_bias")[chosen] if module.has_bias else y
