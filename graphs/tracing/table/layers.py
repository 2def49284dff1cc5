"""Products, convolutions, norms and attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.graphs.tracing.table.promotion import widened
from atb_py.graphs.tracing.table.rows import apply, decline_if, row
from atb_py.ops.attention.dense_attention import Attention
from atb_py.ops.base import checks as check
from atb_py.ops.linear.linear import Linear, Matmul
from atb_py.ops.norms.layer_norm import LayerNorm
from atb_py.ops.norms.rms_norm import RmsNorm
from atb_py.tiling.attention.scoring import Scoring
from atb_py.tiling.base.spec import DType, TensorSpec

_MAX_TAPS = 7  # of a depthwise convolution, so that its inputs fit one element-wise launch


@row("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    decline_if(weight.ndim != 2)
    return apply(Linear(), x, weight, bias)


@row("matmul")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    decline_if(b.ndim < 2 or (a.ndim < 2 and b.ndim > 2))
    if b.ndim > 2 and a.shape[:-2] != b.shape[:-2]:
        batch = check.broadcast(("input", "other"), [TensorSpec(x.shape[:-2], x.dtype) for x in (a, b)])
        a, b = (x.expand(*batch, *x.shape[-2:]) for x in (a, b))
    return apply(Matmul(transpose_a=False, transpose_b=False), a, b)


@row("mm")
def _mm(a: Tensor, b: Tensor) -> Tensor:
    decline_if(not a.ndim == b.ndim == 2)
    return _matmul(a, b)


@row("bmm")
def _bmm(a: Tensor, b: Tensor) -> Tensor:
    decline_if(not a.ndim == b.ndim == 3 or a.shape[0] != b.shape[0])
    return _matmul(a, b)


@row("addmm")
def _addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    decline_if(not a.ndim == b.ndim == 2 or beta != 1 or alpha != 1)
    if x.ndim == 1 and x.shape[0] == b.shape[1]:
        return apply(Linear(), a, b.t(), x)
    decline_if(a.dtype != torch.float32)  # the product must not be rounded before the sum
    return _mm(a, b) + x.expand(a.shape[0], b.shape[1])


@row("convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    """A product with each window of x, where that costs little memory: in one dimension, and for patches."""
    *steps, transposed, _, groups = geometry
    kernel = weight.shape[2:]
    stride, padding, dilation = (list(values) * (len(kernel) // len(values)) for values in steps)
    decline_if(transposed or x.ndim != weight.ndim or not x.numel() or x.shape[1] != groups * weight.shape[1])
    patches = all(size <= step for size, step in zip(kernel, stride, strict=True))
    decline_if((len(kernel) > 1 and not patches) or min(padding) < 0 or min(dilation) < 1)
    if groups > 1:
        decline_if(len(kernel) > 1 or not groups == x.shape[1] == len(weight) or kernel[0] > _MAX_TAPS)
        return _depthwise(_windows(x, 2, kernel, stride, padding, dilation), weight, bias)
    # The values of a window that lie together in memory go last.
    if patches:
        windows = _windows(x, 2, kernel, stride, padding, dilation).movedim(1, -1 - len(kernel))
    else:
        windows, weight = _windows(x.mT, 1, kernel, stride, padding, dilation).mT, weight.mT
    rows = windows.reshape(*windows.shape[: 1 + len(kernel)], math.prod(weight.shape[1:]))
    return _linear(rows, weight.flatten(1), bias).movedim(-1, 1)


def _windows(x: Tensor, first: int, *geometry: Sequence[int]) -> Tensor:
    """The axes from `first` on count windows, and as many new ones at the end run through a window."""
    for axis, (size, step, margin, gap) in enumerate(zip(*geometry, strict=True), first):
        x = torch.constant_pad_nd(x, [0, 0] * (x.ndim - 1 - axis) + [margin, margin]) if margin else x
        x = x.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
    return x


def _depthwise(windows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    decline_if(not windows.is_floating_point())
    terms = [widened(tap) * widened(factor) for tap, factor in zip(windows.unbind(-1), weight.unbind(-1), strict=True)]
    terms += [] if bias is None else [bias.unsqueeze(-1)]
    return sum(terms[1:], terms[0]).to(windows.dtype)


def _check_normalized(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> None:
    fits = len(shape) and tuple(x.shape[-len(shape) :]) == tuple(shape)
    expect(fits, "normalized_shape", f"the last sizes of {list(x.shape)}", list(shape))
    for given in parameters:
        expect(given is None or tuple(given.shape) == tuple(shape), "weight or bias", list(shape), given)


@row("rms_norm")
def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    _check_normalized(x, shape, weight)
    decline_if(weight is None and len(shape) > 1)
    return apply(RmsNorm(torch.finfo(torch.float32).eps if eps is None else eps), x, weight)


@row("layer_norm")
def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    _check_normalized(x, shape, weight, bias)
    return apply(LayerNorm(eps, first_axis=None if len(shape) == 1 else -len(shape)), x, weight, bias)


@row("group_norm")
def _group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    decline_if(x.ndim < 2 or groups < 1 or x.shape[1] % groups or not x.numel())
    decline_if(x.dtype not in (torch.float32, torch.float16, torch.bfloat16))
    decline_if(any(given is not None and given.shape != x.shape[1:2] for given in (weight, bias)))
    y = apply(LayerNorm(eps, dtype=DType.FLOAT32), x.reshape(x.shape[0], groups, -1)).reshape(x.shape)
    by_channel = (-1, *[1] * (x.ndim - 2))
    y = y if weight is None else y * weight.reshape(by_channel)
    return (y if bias is None else y + bias.reshape(by_channel)).to(x.dtype)


@row("scaled_dot_product_attention")
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    decline_if(dropout_p or not 2 <= q.ndim == k.ndim == v.ndim <= 4)
    if is_causal and q.shape[-2] != k.shape[-2]:
        # torch aligns the first query with the first key, and we align the last with the last.
        decline_if(mask is not None)
        queries, keys = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
        mask, is_causal = keys <= queries.unsqueeze(1), False
    decline_if(q.ndim > 2 and not enable_gqa and k.shape[-3] not in (q.shape[-3], 1))
    missing = 4 - q.ndim
    result = apply(
        Attention(Scoring(scale, is_causal)), *(x[(None,) * missing] if missing else x for x in (q, k, v)), mask
    )
    return result[(0,) * missing] if missing else result
