"""How rows are declared, and which of torch's decompositions serve the operators that have none."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload

from atb_py.errors import AtbError
from atb_py.graphs.tracing.traced import Traced, record
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op

_F = TypeVar("_F", bound=Callable[..., Any])

ROWS: dict[OpOverload, Callable[..., Any]] = {}

# Beyond torch's core set, which leaves these whole.
_MORE = """
    _log_softmax _native_batch_norm_legit_no_training hardtanh leaky_relu native_batch_norm native_layer_norm
"""
# As formulas these are slower than torch's kernels, or lose their accuracy.
_LESS = ("upsample", "im2col", "col2im", "reflection_pad", "max_unpool", "isin", "linspace", "logspace", "_euclidean")


class Declined(AtbError):
    """No kernel of ours serves this call."""


def decline_if(condition: object) -> None:
    if condition:
        raise Declined


def row(names: str) -> Callable[[_F], _F]:
    """For aten's overloads, such as "add.Tensor", and "relu" for a default one."""

    def declare(function: _F) -> _F:
        for name in names.split():
            packet, _, overload = name.partition(".")
            ROWS[getattr(getattr(torch.ops.aten, packet), overload or "default")] = function
        return function

    return declare


def apply(op: Op, *inputs: Tensor | None) -> Traced:
    return record(op, *inputs)[0]


def axis_of(x: Tensor, dim: int) -> int:
    """As in torch, a tensor without axes answers to 0 and -1."""
    return check.axis("dim", dim, max(x.ndim, 1))


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    return _decompositions().get(op)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    more = torch._decomp.get_decompositions([getattr(torch.ops.aten, name) for name in _MORE.split()])
    found = torch._decomp._core_aten_decompositions_post_autograd() | more
    return {op: function for op, function in found.items() if not str(op).removeprefix("aten.").startswith(_LESS)}
