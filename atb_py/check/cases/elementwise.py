"""Elewise, Activation, and chains of traced arithmetic."""

from collections.abc import Iterator
from math import inf, nan
from typing import Any

import torch
from torch.nn.functional import gelu, silu

import atb_py as atb
from atb_py.check.case import Case, Tensors, group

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
