"""The kernels and modes that only fusion reaches. Intermediate values are fp32, so nothing rounds on the way."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import gelu, layer_norm, linear, rms_norm, silu

import atb_py as atb
from atb_py.check.case import Case, Tensors, group


@group()
def fused_projections(t: Tensors) -> Iterator[Case]:
    for rows, hidden, inner in ((1, 64, 96), (19, 50, 41), (70, 1600, 40)):
        gate, up, down = (
            t(inner, hidden, scale=hidden**-0.5),
            t(inner, hidden, scale=hidden**-0.5),
            t(hidden, inner, scale=0.1),
        )
        x = t(rows, hidden, dtype=torch.float32)
        yield Case(f"mlp {rows} x {hidden} x {inner}", _mlp(gate, up, down, t(inner), t(hidden)), x)
    given = atb.graph(lambda x, w, b, r: atb.swiglu(atb.linear(x, w) + b) + r)
    yield Case("given weights", given, t(9, 30, dtype=torch.float32), t(82, 30, scale=0.2), t(82), t(9, 41))
    table = t(70, 33)
    tied = atb.graph(lambda ids: atb.linear(atb.gather(table, ids).float(), table))
    yield Case("tied embedding", tied, t.ints([[69, 0], [31, 32]]))


def _mlp(*weights: torch.Tensor) -> atb.Operation:
    gate, up, down, up_bias, down_bias = weights
    return atb.graph(lambda x: x + atb.linear(silu(atb.linear(x, gate)) * atb.linear(x, up, up_bias), down, down_bias))


@group()
def fused_encoder(t: Tensors) -> Iterator[Case]:
    weight, bias, gamma = t(82, 50, scale=0.15), t(82), t(50)
    x, skip = t(3, 7, 50, dtype=torch.float32), t(3, 7, 50)

    def gated(x: Any) -> Any:
        gate, up = linear(x, weight, bias).chunk(2, -1)
        return gelu(gate) * up

    def pooled(x: Any, mask: Any) -> Any:
        return gelu(linear(x, weight, bias)).masked_fill(mask.unsqueeze(-1) == 0, 0).sum(1)

    yield Case("GeGLU", atb.graph(gated), x)
    yield Case("a formula", atb.graph(lambda x: (y := linear(x, weight, bias)) * (1.7 * y).sigmoid()), x)
    yield Case("into a cat", atb.graph(lambda x: torch.cat([linear(x, weight), x.exp()], -1)), x)
    yield Case("padding skipped", atb.graph(pooled), x, t.below(2, 3, 7))
    for norm in (layer_norm, rms_norm):
        yield Case(f"{norm.__name__}, then a sum", atb.graph(lambda x, y, f: f(x, (50,), gamma) + y), x, skip, f=norm)


@group()
def fused_rope_and_cache(t: Tensors) -> Iterator[Case]:
    q_gamma, k_gamma = t(24), t(24)

    def prologue(qkv: Any, cos: Any, sin: Any, *cache: Any, norm: bool) -> Any:
        q, k, v = (part.unflatten(1, (-1, 24)) for part in qkv.split([96, 48, 48], 1))
        q, k = (atb.rms_norm(q, q_gamma), atb.rms_norm(k, k_gamma)) if norm else (q, k)
        q, k = atb.rope(q, k, cos, sin)
        return q, *atb.reshape_and_cache(k, v, *cache)

    for norm, rotary in ((False, 24), (True, 24), (True, 8)):
        cache = (t(3, 4, 2, 24), t(3, 4, 2, 24), t.ints([11, -1, 0, 5, 6]))
        tensors = (t(5, 192, dtype=torch.float32), t(5, rotary), t(5, rotary), *cache)
        yield Case(f"norm {norm}, rotary width {rotary}", atb.graph(prologue), *tensors, norm=norm)
    # With these tables each key is rounded once, so that even the last bits of its scale are the reference's.
    tables = t.floats(t.below(2, 5, 24) * 2 - 1), t.floats(t.below(3, 5, 24) / 2)
    cache = (t.int8s(3, 4, 2, 28), t.int8s(3, 4, 2, 28), t.ints([11, -1, 0, 5, 6]))
    yield Case("into int8", atb.graph(prologue), t(5, 192, dtype=torch.float32), *tables, *cache, norm=False)
