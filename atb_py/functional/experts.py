"""The two steps of a mixture of experts."""

from typing import Any

from torch import Tensor

from atb_py.graphs.running.units import call
from atb_py.ops.experts.grouped_linear import GroupedLinear, MixedLinear
from atb_py.ops.experts.route import Route


def route(logits: Tensor, k: int, *, normalize: bool = True, out: Any = None) -> tuple[Tensor, Tensor]:
    """From logits [T, E], each token's k best experts: their fp32 weights [T, k] and their int32 ids [T, k].

    The weights are a softmax over the chosen k, or over all E without `normalize`. Ties go to the lower id.
    """
    weights, experts = call((Route, k, normalize), (logits,), out)
    return weights, experts


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    experts: Tensor,
    weights: Tensor | None = None,
    *,
    swiglu: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """y[t, c] = x[t] @ weight[experts[t, c]]^T, for weight [E, N, D] and experts [T, k]. Gives [T, k, N].

    x is [T, D], or [T, k, D] with a row for each choice. With `swiglu` an expert's rows are its gate and then its
    up, and N halves. Given `weights` [T, k], gives the weighted sum over the choices, [T, N].
    """
    if weights is None:
        return call((GroupedLinear, swiglu), (x, weight, experts), out)[0]
    return call((MixedLinear, swiglu), (x, weight, experts, weights), out)[0]
