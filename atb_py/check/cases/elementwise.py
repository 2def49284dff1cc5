"""Elewise, Activation, and chains of traced arithmetic."""

from collections.abc import Iterator
from math import inf, nan
from typing import Any

import torch
from torch.nn.functional import gelu, silu

import atb_py as atb
from atb_py.check.case import FLOATS, Case, Tensors, group

_SPECIAL = [0.0, -0.0, 1e-39, 1e-6, 0.5, -0.5, 20, -20, 88.6, -100, 1e4, -1e4, 65504, inf, -inf, nan]


@group()
def elewise(t: Tensors) -> Iterator[Case]:
    for kind in ("add", "sub", "mul", "realdiv", "less", "greater", "equal", "logical_and", "logical_or"):
        yield Case(kind, atb.elewise, t(2, 1, 37), t(3, 37), elewise_type=kind)
        yield Case(f"{kind}, special", atb.elewise, t.floats(_SPECIAL)[:, None], t.floats(_SPECIAL), elewise_type=kind)
    for kind in ("cos", "sin", "neg", "tanh", "logical_not", "cast"):
        yield Case(kind, atb.ElewiseParam(f"elewise_{kind}"), t(5, 1301, scale=4))
        yield Case(f"{kind}, special", atb.ElewiseParam(f"elewise_{kind}"), t.floats(_SPECIAL))
    for target in ("acl_float", "acl_float16", "acl_bf16"):
        values = t.place(t(3000, dtype=torch.float32).mul(4).exp().mul(t(3000).sign()).to(t.dtype))
        yield Case(target, atb.ElewiseParam("elewise_cast", out_tensor_type=target), values, exact=True)
    yield Case("muls", atb.ElewiseParam("elewise_muls", muls_param={"var_attr": 0.3}), t(70000))
    yield Case("scalars", atb.elewise, t(), t(), elewise_type="add")
    yield Case("empty", atb.elewise, t(0, 3), t(3), elewise_type="add")


@group(torch.int32, torch.int64)
def elewise_integers(t: Tensors) -> Iterator[Case]:
    large = torch.iinfo(t.dtype).max // 4
    for kind in ("add", "sub", "less", "greater", "equal"):
        x, y = t.ints([[large], [large + 1], [-5]], t.dtype), t.ints([large, 1, -5, 0], t.dtype)
        yield Case(kind, atb.elewise, x, y, elewise_type=kind)
    yield Case("cast", atb.ElewiseParam("elewise_cast", out_tensor_type="acl_int64"), t.ints([large + 1, -1], t.dtype))
    yield Case("arithmetic", atb.graph(lambda x: (x * 3 - 1, x / 2, x.float() + 0.5)), t.below(999, 50, dtype=t.dtype))


@group()
def activation(t: Tensors) -> Iterator[Case]:
    for kind in ("relu", "gelu", "fast_gelu", "swish", "log", "sigmoid"):
        yield Case(kind, atb.activation, t(3, 1301, scale=5), activation_type=kind)
        yield Case(f"{kind}, special", atb.ActivationParam(f"activation_{kind}", 0.7), t.floats(_SPECIAL))
    for shape in ((1, 2), (2, 3, 74), (40, 3072), (0, 4)):
        yield Case(f"swiglu {shape}", atb.swiglu, t(*shape, scale=3))


@group()
def elementwise_chain(t: Tensors) -> Iterator[Case]:
    def long(x: Any, y: Any, z: Any) -> Any:
        shared = (x * y - 0.25).tanh()
        return gelu(shared) * z + (2 - shared).sqrt() / (z.abs() + 1).rsqrt() + silu(-x).exp().log()

    yield Case("a tree", atb.graph(long), t(7, 5, 301), t(301), t(7, 5, 1))
    yield Case("explicit casts", atb.graph(lambda x: (x.bfloat16().float() - x.half().float()) * 256), t(999))
    yield Case("exp and tan", atb.graph(lambda x: (x.exp(), x.tan(), x.sqrt())), t.floats(_SPECIAL))


@group()
def elementwise_selection(t: Tensors) -> Iterator[Case]:
    def unary(x: Any) -> Any:
        return x.erf(), x.abs().log1p(), x.floor(), x.ceil()

    def choices(x: Any, y: Any) -> Any:
        return torch.maximum(x, y), torch.minimum(x, y), torch.where(x > y, x, y), x.masked_fill(y <= 0, -inf)

    yield Case("unary", atb.graph(unary), t(3, 1301, scale=3))
    yield Case("unary, special", atb.graph(lambda x: (*unary(x), x.log1p())), t.floats(_SPECIAL))
    yield Case("choices", atb.graph(choices), t(2, 1, 37), t(3, 37), exact=True)
    yield Case("choices, special", atb.graph(choices), t.floats(_SPECIAL)[:, None], t.floats(_SPECIAL), exact=True)


@group(torch.int32, torch.int64)
def elementwise_bits(t: Tensors) -> Iterator[Case]:
    x, y = (t.ints(torch.randint(-999, 999, shape, generator=t.random), t.dtype) for shape in ((3, 301), (301,)))
    yield Case("bitwise", atb.graph(lambda x, y: (x & y, x | y, x ^ y, ~x)), x, y)
    yield Case("division", atb.graph(lambda x: (x // 7, x % 7)), x)
    yield Case("choices", atb.graph(lambda x, y: (x.maximum(y), x.minimum(y), torch.where(x > y, x, 3))), x, y)
    yield Case("a range", atb.graph(lambda x: x.flip(1)), x)


@group(*FLOATS, torch.int32)
def sums_and_extremes(t: Tensors) -> Iterator[Case]:
    def along(x: Any, *, axis: int) -> Any:
        return x.sum(axis), x.cumsum(axis), x.max(axis), x.min(axis), (x > 2).any(axis), x.float().mean(axis)

    for shape, axis in (((3, 2100), 1), ((5, 2100), 0), ((2, 7, 33), 1), ((1, 1), 0), ((0, 4), 1)):
        yield Case(f"{shape}, axis {axis}", atb.graph(along), t(*shape, scale=2), axis=axis)
    yield Case("axes apart", atb.graph(lambda x: (x.sum((0, 2)), x.amax((0, 2), keepdim=True))), t(3, 4, 5))
    yield Case("no values", atb.graph(lambda x: x.sum(0)), t(0, 3))
    if t.dtype.is_floating_point:
        yield Case("special", atb.graph(lambda x: (x.max(0), x.min(0), x[:-1].argmax(), x.sum())), t.floats(_SPECIAL))
