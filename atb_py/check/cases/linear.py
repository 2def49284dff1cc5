"""Linear, with weights given at the call and with constant ones."""

from collections.abc import Iterator
from math import inf, nan

import torch

import atb_py as atb
from atb_py.check.case import FLOATS, Case, Tensors, group


@group()
def linear(t: Tensors) -> Iterator[Case]:
    sizes = [(rows, 37, 45) for rows in range(8)] + [(1, 1, 1), (3, 0, 5), (3, 5, 0), (2, 1700, 70), (131, 1601, 100)]
    for rows, depth, columns in sizes:
        x, weight, bias = t(rows, depth), t(columns, depth, scale=max(depth, 1) ** -0.5), t(columns)
        yield Case(f"{rows} x {depth} x {columns}", atb.linear, x, weight, bias)
        yield Case(f"{rows} x {depth} x {columns}, constant", _constant(weight, bias), x)
    for dtype in FLOATS:
        yield Case(f"{dtype} weight", atb.linear, t(2, 5, 64), weight := t(33, 64, dtype=dtype))
        yield Case(f"constant {dtype} weight", _constant(weight, None), t(64))
    yield Case("special values", atb.linear, t.floats([[inf, 1], [nan, 0], [1, 2]]), t.floats([[1, 1], [0, 1]]))


def _constant(weight: torch.Tensor, bias: torch.Tensor | None) -> atb.Operation:
    return atb.graph(lambda x: atb.linear(x, weight, bias))


@group()
def linear_modes(t: Tensors) -> Iterator[Case]:
    yield Case("default", atb.LinearParam(), t(2, 5, 24), t(40, 24), t(1, 40, dtype=torch.float32))
    yield Case("both transposed", atb.LinearParam(True, False, False), t(24, 5), t(24, 40))
    yield Case("batched", atb.LinearParam(), t(3, 5, 24), t(3, 40, 24), t(3, 40))
    yield Case("batched, one bias", atb.LinearParam(transpose_b=False), t(3, 5, 24), t(3, 24, 40), t(40))
    yield Case("ein sum", atb.LinearParam(False, False, False, matmul_type=1), t(5, 3, 24), t(3, 24, 40))
    accum = t(5, 40, dtype=torch.float32)
    yield Case("accumulate", atb.LinearParam(has_bias=False, en_accum=True), t(5, 24), t(40, 24), accum)
