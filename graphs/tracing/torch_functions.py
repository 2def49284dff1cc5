"""The functions of torch that can be traced and are not methods of a tensor, under their names and signatures."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from atb_py.errors import expect
from atb_py.ops.attention.dense_attention import Attention
from atb_py.ops.base.op import Op
from atb_py.ops.linear.linear import Linear
from atb_py.ops.movement.concat import Concat
from atb_py.ops.norms.layer_norm import LayerNorm
from atb_py.ops.norms.rms_norm import RmsNorm

# An op, and then its inputs.
Application = tuple[Op, *tuple[Any, ...]]


def _cat(tensors: Sequence[Any], dim: int = 0) -> Application:
    return Concat(dim, len(tensors)), *tensors


def _stack(tensors: Sequence[Any], dim: int = 0) -> Application:
    return _cat([x.unsqueeze(dim) for x in tensors], dim)


def _linear(input: Any, weight: Any, bias: Any = None) -> Application:
    return Linear(), input, weight, bias


def _check_normalized(x: Any, shape: Sequence[int]) -> None:
    fits = len(shape) and tuple(x.shape[-len(shape) :]) == tuple(shape)
    expect(fits, "normalized_shape", f"the last sizes of {list(x.shape)}", list(shape))


def _rms_norm(input: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Application:
    _check_normalized(input, normalized_shape)
    expect(weight is not None or len(normalized_shape) == 1, "weight", "a tensor, for a norm of several axes", None)
    if weight is not None:
        expect(tuple(weight.shape) == tuple(normalized_shape), "weight", list(normalized_shape), list(weight.shape))
    return RmsNorm(torch.finfo(torch.float32).eps if eps is None else eps), input, weight


def _layer_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Application:
    _check_normalized(input, normalized_shape)
    axes = len(normalized_shape)
    return LayerNorm(eps, first_axis=None if axes == 1 else -axes), input, weight, bias


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Application:
    expect(dropout_p == 0, "dropout_p", 0, dropout_p)
    # torch aligns the first query with the first key, and we align the last with the last.
    expect(not is_causal or query.shape[-2] == key.shape[-2], "is_causal", "as many queries as keys", "other counts")
    if not enable_gqa and query.ndim == key.ndim == 4:
        heads = query.shape[1], key.shape[1]
        expect(heads[1] in (heads[0], 1), "key", f"{heads[0]} heads, or enable_gqa=True", heads[1])
    return Attention(scale, is_causal, None), query, key, value, attn_mask


FUNCTIONS: dict[str, Callable[..., Application]] = {
    "cat": _cat,
    "concat": _cat,
    "stack": _stack,
    "linear": _linear,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "scaled_dot_product_attention": _attention,
}
