"""Projections, norms and activations."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from atb_py.errors import expect
from atb_py.graphs.running.units import call
from atb_py.ops.base.op import Op
from atb_py.ops.elementwise.activation import ActivationParam, Swiglu
from atb_py.ops.elementwise.elewise import ElewiseParam
from atb_py.ops.linear.linear import Linear
from atb_py.ops.norms.layer_norm import LayerNorm
from atb_py.ops.norms.rms_norm import RmsNorm
from atb_py.ops.norms.softmax import Softmax

_FLOAT32_EPSILON = 2.0**-23


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """x @ weight^T + bias, in x's dtype. A weight that a graph captures is packed once, and runs faster."""
    return call((Linear,), (x, weight, bias, None), out)[0]


def rms_norm(
    x: Tensor,
    gamma: Tensor | None = None,
    eps: float = _FLOAT32_EPSILON,
    *,
    residual: Tensor | None = None,
    out: Any = None,
) -> Any:
    """Norms over the axes that gamma covers. Given a residual, gives the norm of x + residual, and that sum."""
    results = call((RmsNorm, eps, residual is not None), (x, gamma, residual, None), out)
    return results[0] if residual is None else tuple(results)


def layer_norm(
    x: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    out: Any = None,
) -> Any:
    """Norms over the axes that gamma covers. Given a residual, gives the norm of x + residual, and that sum."""
    results = call((LayerNorm, eps, residual is not None), (x, gamma, beta, residual), out)
    return results[0] if residual is None else tuple(results)


def swiglu(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """silu(gate) * up, where gate and up are the halves of the last axis."""
    return call((Swiglu,), (x,), out)[0]


def softmax(x: Tensor, dim: int | Sequence[int] = -1, *, out: Tensor | None = None) -> Tensor:
    """Over one axis, or jointly over consecutive ones."""
    return call((Softmax, tuple(dim) if isinstance(dim, Sequence) else (dim,)), (x,), out)[0]


def activation(x: Tensor, activation_type: int | str, *, out: Tensor | None = None) -> Tensor:
    """One of ATB's ActivationType, with or without its prefix: "relu", "gelu" (exact), "swish", "sigmoid"..."""
    return call((_activation, activation_type), (x,), out)[0]


def elewise(x: Tensor, y: Tensor | None, elewise_type: int | str, *, out: Tensor | None = None) -> Tensor:
    """One of ATB's ElewiseType, with or without its prefix: "add", "less"... For "sin" and its like, y=None."""
    tensors = (x,) if y is None else (x, y)
    return call((_elewise, elewise_type, len(tensors)), tensors, out)[0]


def _prefixed(prefix: str, kind: int | str) -> int | str:
    return prefix + kind.upper().removeprefix(prefix) if isinstance(kind, str) else kind


def _activation(kind: int | str) -> Op:
    return ActivationParam(_prefixed("ACTIVATION_", kind), gelu_mode="NONE_MODE")._bind().op


def _elewise(kind: int | str, count: int) -> Op:
    param = ElewiseParam(_prefixed("ELEWISE_", kind))
    name, (op, inputs, _) = param.elewise_type.name, param._bind()
    expect(name != "ELEWISE_MULS", "Elewise: elewise_type", "one without a parameter (or an ElewiseParam)", name)
    expect(len(inputs) == count, f"Elewise: {name}", f"{len(inputs)} tensors", count)
    return op
