"""Pad, Unpad, Trig, ColwiseMul, RopeMatrix and NormRopeConcat."""

from collections.abc import Iterator
from itertools import accumulate, product
from math import inf, nan

import torch

import atb_py as atb
from atb_py.check.case import Case, Tensors, group


@group()
def pad(t: Tensors) -> Iterator[Case]:
    yield Case("empty sequences", atb.pad, t(9, 37), t.ints([0, 2, 0, 7, 0]), exact=True)
    yield Case("many sequences", atb.pad, t(400, 1100), t.below(3, 150, 1, dtype=torch.int64), exact=True)
    yield Case("no tokens", atb.pad, t(0, 8), t.ints([0, 0]), exact=True)
    yield Case("no sequences", atb.pad, t(3, 8), t.ints([]), exact=True)
    yield Case("Param", atb.PadParam(), t(5, 2), t.below(1, 1, 5), t.ints([[2], [3]]), t.below(9, 2, 3), exact=True)


@group(torch.int64)
def unpad(t: Tensors) -> Iterator[Case]:
    for lengths, width in (([2, 1, 3], 3), ([0, 4, 0], 4), ([5, 5], 5), ([i * 7 % 301 for i in range(200)], 300)):
        padding = list(accumulate(width - length for length in lengths))
        ids, total = t.below(50000, len(lengths), width, dtype=t.dtype), t.ints([[sum(lengths)]], torch.int64)
        yield Case(f"{len(lengths)} x {width}", atb.UnpadParam(), ids, t.ints(padding), total, t.ints(lengths))


@group()
def trig(t: Tensors) -> Iterator[Case]:
    for length in (0, 1, 7, 33, 1000, 20011):
        yield Case(f"{length} values", atb.trig, t(length, scale=3))
    for scale in (1e3, 1e5, 3e6, 1e20):
        yield Case(f"around {scale:g}", atb.TrigParam(), t(3, 333, scale=scale))
    yield Case("poles", atb.trig, t.floats(torch.arange(1, 600_000, 997, dtype=torch.float64) * torch.pi / 2))
    yield Case("special values", atb.trig, t.floats([0.0, -0.0, 1e-30, inf, -inf, nan]))


@group(torch.complex64)
def colwise_mul(t: Tensors) -> Iterator[Case]:
    for rows, columns in ((1, 1), (3, 5), (1, 70001), (30011, 3), (0, 4), (4, 0)):
        yield Case(f"{rows} x {columns}", atb.colwise_mul, t(rows, columns), t(rows))
    yield Case("conjugated views", atb.ColwiseMulParam(), t(4, 9).conj(), t(4).conj())


def rotation_matrix(*widths: int, interleave: bool = False) -> torch.Tensor:
    """The y of RopeMatrix that rotates each of these sections of a head."""
    turn = torch.tensor([[0.0, 1.0], [-1.0, 0.0]])
    factors = [(torch.eye(width // 2), turn) if interleave else (turn, torch.eye(width // 2)) for width in widths]
    y: torch.Tensor = torch.block_diag(*(torch.kron(a, b) for a, b in factors))
    return y


@group()
def rope_matrix(t: Tensors) -> Iterator[Case]:
    shuffled = torch.eye(72)[torch.randperm(72, generator=t.random)] * torch.tensor([1.0, -1.0]).repeat(36)
    matrices = {
        "half": rotation_matrix(128),
        "interleaved": rotation_matrix(80, interleave=True),
        "three axes": rotation_matrix(44, 44, 40),
        "two values": rotation_matrix(2),
        "any permutation": shuffled,
        "nearly a permutation": rotation_matrix(10) + torch.eye(10)[3].diag(),
        "a scaled permutation": rotation_matrix(16) * 2,
        "dense": torch.randn(38, 38, generator=t.random) / 6,
        "zero": torch.zeros(6, 6),
    }
    for name, y in matrices.items():
        width = len(y)
        yield Case(name, atb.rope_matrix, t(2, 3, 77, width), t.floats(y), t(1, 1, 77, width), t(77, width))
    y = t.floats(rotation_matrix(8))
    yield Case("tables by batch", atb.RopeMatrixParam(), t(2, 3, 5, 8), y, t(2, 1, 5, 8), t(2, 1, 5, 8))
    yield Case("fp32 tables", atb.rope_matrix, t(5, 8), y, t(5, 8, dtype=torch.float32), t(5, 8, dtype=torch.float32))
    yield Case("empty", atb.rope_matrix, t(2, 3, 0, 8), y, t(0, 8), t(0, 8))


@group()
def norm_rope_concat(t: Tensors) -> Iterator[Case]:
    def streams(length: int, heads: int = 3, kv_heads: int = 3, width: int = 18) -> list[torch.Tensor]:
        return [t(2, length, count, width) for count in (heads, kv_heads, kv_heads)]

    def affine(kind: atb.NormType, heads: int = 3, kv_heads: int = 3, width: int = 18) -> list[torch.Tensor]:
        return [t(width * (n if "ACROSS" in kind.name else 1)) for n in (heads, heads, kv_heads, kv_heads)]

    kinds = list(atb.NormType)
    for main, added in zip(kinds, kinds[3:] + kinds[:3], strict=True):
        tensors = (*streams(5, 4, 2), *streams(3, 4, 2), *affine(main, 4, 2), *affine(added, 4, 2), t(7, 18), t(7, 18))
        param = atb.NormRopeConcatParam(main, added, main % 3, main // 5, 1e-6, is_training=True)
        yield Case(f"{main.name} and {added.name}", param, *tensors)

    weights = affine(atb.NormType.RMS_NORM_AFFINE, width=72)
    for rope, order, rows, rotary in product(("interleave", "half"), (0, 1), (0, 50, 90), (72, 20)):
        tables = [t(rows, rotary, dtype=torch.float32) for _ in "sc"]
        tensors = (*streams(61, width=72), *streams(9, width=72), *weights, *weights, *tables)
        options = {"norm_type": 4, "norm_added_type": 2, "rope_type": rope, "concat_order": order}
        yield Case(f"{rope}, order {order}, tables {rows} x {rotary}", atb.NormRopeConcatParam(**options), *tensors)

    for kind in ("layer_norm", "layer_norm_across_heads"):
        equal = t.floats(torch.full((2, 1, 3, 18), 100.7))
        yield Case(f"equal values, {kind}", atb.norm_rope_concat, equal, *streams(1)[1:], norm_type=kind)
    yield Case("transpose alone", atb.norm_rope_concat, *streams(4), exact=True)
    yield Case("more keys than queries", atb.norm_rope_concat, t(2, 1, 3, 18), *streams(6)[1:], norm_type="l2_norm")
    yield Case("encoder keys alone", atb.norm_rope_concat, *streams(4), None, *streams(2)[1:], norm_added_type=3)
    yield Case("empty main stream", atb.norm_rope_concat, *streams(0), *streams(2), norm_type=1, norm_added_type=1)
