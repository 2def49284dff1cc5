"""ATB's smaller operations, and a case in the form of a Param for those that others test as unit calls."""

from collections.abc import Iterator
from math import inf

import torch

import atb_py as atb
from atb_py.check.case import Case, Tensors, group


@group()
def reductions(t: Tensors) -> Iterator[Case]:
    for kind in ("max", "min", "sum"):
        for axes in ([0], [2, 0], [0, 1, 2]):
            yield Case(f"{kind} over {axes}", atb.ReduceParam(f"reduce_{kind}", axes), t(3, 4, 5))
        yield Case(f"{kind} of integers", atb.ReduceParam(f"reduce_{kind}", [1]), t.below(2**26, 3, 9))
    for axis in (0, 2):
        yield Case(f"running sum along {axis}", atb.CumsumParam([axis]), t(3, 4, 50))


@group()
def selections(t: Tensors) -> Iterator[Case]:
    yield Case("where", atb.WhereParam(), t.below(2, 3, 1, dtype=torch.int8), t(3, 5), t(2, 1, 5), exact=True)
    yield Case("masked fill", atb.FillParam(True, [-inf]), t(3, 5), t.below(2, 5, dtype=torch.bool), exact=True)
    yield Case("of integers", atb.FillParam(True, [-7]), t.below(99, 3, 5), t.below(2, 3, 5, dtype=torch.int8))
    yield Case("fill", atb.FillParam(False, [0.1], [2, 3]), exact=True)
    yield Case("windows", atb.AsStridedParam([4, 3, 2], [2, 1, 0], [6]), t(3, 5), exact=True)


@group()
def swiglu_backward(t: Tensors) -> Iterator[Case]:
    yield Case("rows", atb.ActivationParam("activation_swiglu_backward"), t(2, 3, 17), t(2, 3, 34, scale=3))


@group(torch.float16, torch.bfloat16)
def dynamic_ntk(t: Tensors) -> Iterator[Case]:
    param = atb.DynamicNTKParam("acl_float16" if t.dtype == torch.float16 else "acl_bf16")
    yield Case("far positions", param, t.below(256_000, 7), t(3, 16, dtype=torch.float32), t.ints([3, 0, 4]))


@group()
def param_modes(t: Tensors) -> Iterator[Case]:
    x, y, gamma = t(3, 20), t(3, 20), t(20)
    for kind in ("add", "sub", "mul", "realdiv", "less", "greater", "equal", "logical_and", "logical_or"):
        yield Case(kind, atb.ElewiseParam(f"elewise_{kind}"), x, y)
    for kind in ("faster_gelu_forward", "swiglu_forward"):
        yield Case(kind, atb.ActivationParam(f"activation_{kind}"), x)
    yield Case("exact gelu", atb.ActivationParam("activation_gelu", gelu_mode="none_mode"), x)
    yield Case("norm", atb.RmsNormParam(1), x, gamma)
    yield Case("high performance", atb.RmsNormParam(1, {"precision_mode": "high_performance_mode"}), x, gamma)
    yield Case("pre-norm with a bias", atb.RmsNormParam(2, pre_norm_param={"has_bias": True}), x, t(20), y, gamma)
    yield Case("post-norm", atb.RmsNormParam(3), x, y, gamma)
