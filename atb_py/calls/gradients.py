"""An operator has no gradient, and says so when one is asked for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from atb_py.errors import AtbError
from atb_py.graphs.running.gradients import NO_GRADIENT


def without_gradient(operator: Any, *args: Any, **kwargs: Any) -> Any:
    leaves = tree_leaves((args, kwargs)) if torch.is_grad_enabled() else []
    tracked = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    if tracked and operator._schema.is_mutable:
        raise AtbError(f"{operator}: {NO_GRADIENT}")
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
        results = operator(*args, **kwargs)
    if not tracked:
        return results
    marked = iter(_FailingBackward.apply(tree_leaves(results), *tracked))  # type: ignore[no-untyped-call]
    return tree_map_only(torch.Tensor, lambda _: next(marked), results)


class _FailingBackward(torch.autograd.Function):
    """Compilers trace the backward pass ahead of time, so it fails only when it is run."""

    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.inputs = [(x.shape, x.dtype) for x in inputs]
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        refusal = torch.ops.atb_py._no_gradient(gradients)
        return None, *(refusal.to(dtype).expand(shape) for shape, dtype in context.inputs)


def _refuse(_gradients: Sequence[torch.Tensor]) -> None:
    raise AtbError(NO_GRADIENT)


_library = torch.library.Library("atb_py", "FRAGMENT")
_library.define("_no_gradient(Tensor[] gradients) -> Tensor")
_library.impl("_no_gradient", _refuse, "CompositeExplicitAutograd")
_library.impl("_no_gradient", lambda gradients: gradients[0].new_empty(()), "Meta")
