"""ATB's int8 modes of Linear, the norms and Elewise."""

from collections.abc import Iterator
from math import inf, nan
from typing import Any

import torch

import atb_py as atb
from atb_py.check.case import Case, Tensors, group

_SHAPES = ((3, 1), (2, 3, 33), (70, 576), (0, 8))
_INT8 = {"quant_type": "quant_int8"}
_DYNAMIC = {**_INT8, "dynamic_quant_type": "dynamic_quant_symmetric"}


@group(torch.float16, torch.bfloat16)
def int8_linear(t: Tensors) -> Iterator[Case]:
    def scales(*shape: int) -> torch.Tensor:
        return t(*shape, scale=1e-3, dtype=torch.float32)

    out = "acl_float16" if t.dtype == torch.float16 else "acl_bf16"
    plain = atb.LinearParam(out_data_type=out)
    for m, k, n in [(m, 37, 50) for m in range(6)] + [(1, 1, 1), (3, 0, 5), (3, 5, 0), (131, 1100, 100)]:
        yield Case(f"{m} x {k} x {n}", plain, t.int8s(m, k), t.int8s(n, k), t.below(9999, n), scales(n))
    packed = t.place(scales(1, 20).cpu().contiguous().view(torch.int32).long())
    turned = atb.LinearParam(True, False, False, out, quant_mode="per_channel")
    yield Case("transposed, packed scales", turned, t.int8s(24, 5), t.int8s(24, 20), packed)
    yield Case("batched", plain, t.int8s(3, 5, 24), t.int8s(3, 20, 24), t.below(99, 3, 20), scales(3, 20))
    per_token = atb.LinearParam(has_bias=False, out_data_type=out, quant_mode="per_token")
    for x, weight, tokens in (((5,), (20,), (5,)), ((3, 5), (3, 20), (5,)), ((3, 5), (20,), (3, 5))):
        tensors = t.int8s(*x, 24), t.int8s(*weight, 24), scales(20), t(*tokens, dtype=torch.float32)
        yield Case(f"per token, {x} by {weight}", per_token, *tensors)


@group()
def int8_norms(t: Tensors) -> Iterator[Case]:
    scale, offset = t.floats([0.03]), t.ints([-7], torch.int8)
    for shape in _SHAPES:
        x, skip, gamma, beta = t(*shape), t(*shape), t(shape[-1]), t(1, shape[-1])
        modes: dict[str, tuple[Any, ...]] = {
            "rms": (atb.RmsNormParam(1, _INT8), x, gamma, beta, scale, offset),
            "rms, dynamic": (atb.RmsNormParam(1, _DYNAMIC), x, gamma, beta),
            "rms, pre-norm": (atb.RmsNormParam(2, pre_norm_param=_INT8), x, skip, gamma, beta, scale, offset),
            "rms, post-norm": (atb.RmsNormParam(3, post_norm_param=_INT8), x, skip, gamma, scale, offset),
            "layer": (atb.LayerNormParam(1, _INT8), x, gamma, beta, scale, offset),
            "layer, dynamic": (atb.LayerNormParam(1, _DYNAMIC), x, gamma, beta),
            "layer, post-norm": (atb.LayerNormParam(3, post_norm_param=_INT8), x, skip, gamma, beta, scale, offset),
        }
        for name, call in modes.items():
            yield Case(f"{name}, {shape}", *call, quantized=True)


@group()
def int8_elewise(t: Tensors) -> Iterator[Case]:
    fixed = atb.ElewiseParam("elewise_quant", {"input_scale": 50, "input_offset": 3})
    per_channel, dynamic = atb.ElewiseParam("elewise_quant_per_channel"), atb.ElewiseParam("elewise_dynamic_quant")
    back = atb.ElewiseParam("elewise_dequant_per_channel")
    for shape in _SHAPES:
        scale, offset = t(shape[-1], scale=0.1), t.int8s(shape[-1])
        yield Case(f"fixed, {shape}", fixed, t(*shape), quantized=True)
        yield Case(f"dynamic, {shape}", dynamic, t(*shape), quantized=True)
        yield Case(f"per channel, {shape}", per_channel, t(*shape), scale, offset, quantized=True)
        yield Case(f"back, {shape}", back, t.int8s(*shape), scale, offset)
    yield Case("two axes, no offset", per_channel, t(2, 3, 9), t(3, 9, scale=0.1), t.int8s(0), quantized=True)
    yield Case("back, no offset", back, t.int8s(2, 9), t(9), t.int8s(0))
    for shape in ((3, 2), (5, 70)):
        yield Case(f"SwiGLU, {shape}", atb.SwigluQuantParam(), t(*shape), quantized=True)
    special = t.floats([[inf, 1, -inf], [nan, 0, 1], [0, 0, 0]])
    yield Case("fixed, special values", fixed, special)
    yield Case("dynamic, special values", dynamic, special)
