"""What a unit call does while torch.compile or torch.export records it: it calls its `torch.ops.atb_py` operator.

Dynamo runs this code symbolically, so it keeps to plain Python.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from atb_py.errors import AtbError, expect
from atb_py.functional.layers import _activation, _elewise
from atb_py.graphs.running import units
from atb_py.integrations.torch_ops import check_out
from atb_py.ops.attention.dense_attention import Attention
from atb_py.ops.attention.paged_attention import PagedAttention
from atb_py.ops.attention.ragged_attention import RaggedAttention
from atb_py.ops.attention.reshape_and_cache import ReshapeAndCache
from atb_py.ops.attention.rope import Rope
from atb_py.ops.colwise_mul import ColwiseMul
from atb_py.ops.elementwise.activation import ActivationType, Swiglu
from atb_py.ops.elementwise.elewise import ElewiseParam
from atb_py.ops.experts.grouped_linear import GroupedLinear, MixedLinear
from atb_py.ops.experts.route import Route
from atb_py.ops.linear.linear import Linear
from atb_py.ops.movement.concat import Concat
from atb_py.ops.movement.gather import Gather
from atb_py.ops.movement.slice import Slice
from atb_py.ops.movement.split import Split
from atb_py.ops.movement.transpose import Transpose
from atb_py.ops.movement.unpad import Unpad
from atb_py.ops.norm_rope_concat import ConcatOrder, NormRopeConcat, NormType, RopeType
from atb_py.ops.norms.layer_norm import LayerNorm
from atb_py.ops.norms.rms_norm import RmsNorm
from atb_py.ops.norms.softmax import Softmax
from atb_py.ops.pad import Pad
from atb_py.ops.rope_matrix import RopeMatrix
from atb_py.ops.trig import Trig

_ops = torch.ops.atb_py
_Tensors = Sequence[Any]


def _member(choices: Any, given: Any) -> Any:
    """An enum's member, from itself, its value or its name in any case."""
    for member in choices:
        if member.name == given.upper() if isinstance(given, str) else member.value == given:
            return member
    raise AtbError(f"expected a {choices.__name__}, got {given!r}")


def _name(choices: Any, given: Any) -> Any:
    return given if isinstance(given, str) else _member(choices, given).name


def _norm_rope_concat(t: _Tensors, *arguments: Any) -> Any:
    *kinds, eps, is_training = arguments
    choices = (NormType, NormType, RopeType, ConcatOrder)
    numbers = [_member(choice, kind).value for choice, kind in zip(choices, kinds, strict=True)]
    return (_ops.norm_rope_concat_training if is_training else _ops.norm_rope_concat)(*t, *numbers, eps)


def _rope(t: _Tensors, chunks: int | None, with_k: bool) -> Any:
    q, k, cos, sin = t[:4]
    return _ops.rope(q, k, cos, sin, chunks is None) if with_k else _ops.rope_q(q, cos, sin, chunks is None)


def _reshape_and_cache(t: _Tensors) -> Any:
    _ops.reshape_and_cache(*t)
    return t[2:4]


def _split(t: _Tensors, parts: Any, dim: int) -> Any:
    if not isinstance(parts, tuple):
        expect(parts >= 1 and t[0].shape[dim] % parts == 0, "Split: split_num", "a divisor of the axis", parts)
        parts = [t[0].shape[dim] // parts] * parts
    return _ops.split(t[0], parts, dim)


# By the first item of a unit call's recipe. Each takes the call's tensors, and then the rest of the recipe.
_OPERATORS: dict[Any, Callable[..., Any]] = {
    Pad: lambda t: _ops.pad(*t[:2]),
    Unpad: lambda t: _ops.unpad(*t),
    RopeMatrix: lambda t: _ops.rope_matrix(*t),
    ColwiseMul: lambda t: _ops.colwise_mul(*t),
    Trig: lambda t: _ops.sin_cos_tan(*t),
    NormRopeConcat: _norm_rope_concat,
    Linear: lambda t: _ops.linear(*t[:3]),
    RmsNorm: lambda t, eps, adds: _ops.add_rms_norm(t[0], t[2], t[1], eps) if adds else _ops.rms_norm(*t[:2], eps),
    LayerNorm: lambda t, eps, adds: (
        _ops.add_layer_norm(t[0], t[3], *t[1:3], eps) if adds else _ops.layer_norm(*t[:3], eps)
    ),
    Swiglu: lambda t: _ops.swiglu(*t),
    Softmax: lambda t, dims: _ops.softmax(*t, dims),
    _activation: lambda t, kind: _ops.activation(*t, _name(ActivationType, kind)),
    _elewise: lambda t, kind, _: _ops.elewise(*(*t, None)[:2], _name(ElewiseParam.ElewiseType, kind)),
    Rope: _rope,
    ReshapeAndCache: _reshape_and_cache,
    Attention: lambda t, *options: _ops.attention(*t, *options),
    RaggedAttention: lambda t, *options: _ops.self_attention(*t[:4], *options),
    PagedAttention: lambda t, *options: _ops.paged_attention(*t[:5], t[6], *options),
    Route: lambda t, *options: _ops.route(*t, *options),
    GroupedLinear: lambda t, swiglu: _ops.grouped_linear(*t, None, swiglu),
    MixedLinear: lambda t, swiglu: _ops.grouped_linear(*t, swiglu),
    Gather: lambda t, *axes: _ops.gather(*t, *axes),
    Split: _split,
    Concat: lambda t, dim, _: _ops.concat(list(t), dim),
    Transpose: lambda t, perm: _ops.transpose(*t, perm),
    Slice: lambda t, *box: _ops.slice(*t, *box),
}


def _call_operator(recipe: units.Recipe, tensors: _Tensors, out: _Tensors | None) -> list[torch.Tensor]:
    results = _OPERATORS[recipe[0]](tensors, *recipe[1:])
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    if out is None:
        return results
    expect(len(out) == len(results), "out", f"{len(results)} tensors", len(out))
    for place, result in zip(out, results, strict=True):
        if place is not None:
            check_out(place, result)
    return [result if place is None else place.copy_(result) for place, result in zip(out, results, strict=True)]


units.call_operator = _call_operator
