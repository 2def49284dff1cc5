"""Routing and the grouped matrix product, with ATB's operations around them."""

from collections.abc import Iterator
from math import inf, nan
from typing import Any

import torch

import atb_py as atb
from atb_py.check.case import Case, Tensors, group


@group()
def route(t: Tensors) -> Iterator[Case]:
    for tokens, experts, k in [(0, 4, 2), (1, 1, 1), (5, 8, 2), (9, 131, 11)]:
        for normalize in (True, False):
            yield Case(f"{k} of {experts}, {normalize=}", atb.route, t(tokens, experts), k=k, normalize=normalize)
    yield Case("many tokens", atb.route, t(70, 16), k=1)
    yield Case("special values", atb.route, t.floats([[1, 1, 1], [-inf, 0, -inf], [0, nan, 2], [0, inf, 1]]), k=2)
    yield Case("a biased softmax", atb.route, t(9, 21), k=4, bias=t(21, scale=0.1), scale=1.5)
    yield Case("given scores", atb.route, t(9, 21), k=4, scores="given", normalize=False)
    groups: dict[str, Any] = {"groups": 5, "kept_groups": 3, "group_top": 2}
    yield Case("sigmoids in groups", atb.route, t(9, 35), k=6, scores="sigmoid", bias=t(35, scale=0.1), **groups)
    yield Case("as torch spells it", atb.graph(_spelled_out), t(9, 21, dtype=torch.float32))
    yield Case("by groups", atb.FusedAddTopkDivParam(4, 2, 2, 5, scale=2.5), t(9, 36), t(36))
    mapped = atb.FusedAddTopkDivParam(2, 1, 1, 3, is_norm=False, enable_expert_mapping=True)
    yield Case("mapped", mapped, t(9, 8), t(8), t.below(6, 8), t.below(99, 8, 5))


def _spelled_out(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    weights, experts = logits.sigmoid().topk(3)
    return weights / (weights.sum(1, keepdim=True) + 0.5).clamp(min=2.9), experts


@group()
def grouped_linear(t: Tensors) -> Iterator[Case]:
    sizes = [(0, 2, 3, 8, 6), (2, 3, 9, 37, 90), (3, 1, 2, 0, 4), (9, 2, 4, 1601, 66), (150, 2, 1, 24, 10)]
    for tokens, k, count, depth, columns in sizes:
        name, experts = f"{tokens} x {k} of {count} x {depth} x {columns}", t.below(count, tokens, k)
        x, weight = t(tokens, depth), t(count, columns, depth, scale=max(depth, 1) ** -0.5)
        yield Case(name, atb.grouped_linear, x, weight, experts)
        yield Case(f"{name}, SwiGLU", atb.grouped_linear, x, weight, experts, swiglu=True)
        yield Case(f"{name}, constant, SwiGLU", _constant(weight, swiglu=True), x, experts)
        yield Case(f"{name}, constant, mixed", _constant(weight), t(tokens, k, depth), experts, t(tokens, k))
    x, weight, bias, experts = t(21, 37), t(3, 90, 37, scale=0.2), t(3, 90), t.below(3, 21, 2)
    clamped = {"swiglu": True, "activation": "fast_gelu", "limit": 1.5, "up_offset": 1.0}
    yield Case("a bias and GELU", atb.grouped_linear, x, weight, experts, bias=bias, activation="gelu")
    yield Case("a bias and a clamped gate, constant", _constant(weight, bias=bias, **clamped), x, experts)


def _constant(weight: torch.Tensor, **epilogue: Any) -> atb.Operation:
    return atb.graph(lambda x, experts, weights=None: atb.grouped_linear(x, weight, experts, weights, **epilogue))


@group(torch.bfloat16)
def sorted_experts(t: Tensors) -> Iterator[Case]:
    ends, tokens = t.ints([3, 3, 8]), t.ints([0, 1, 3, 0, 1, 2, 2, 3])
    yield Case("up", atb.GroupedMatmulWithRoutingParam(False, 2), t(4, 9), t(3, 9, 35), ends, tokens)
    down, scales = atb.GroupedMatmulWithRoutingParam(True, 2, 1, "acl_bf16"), (t.scales(0.01, 3, 35), t.scales(0.01, 8))
    yield Case("down, int8", down, t.int8s(8, 9), t.int8s(3, 35, 9), t.ints([3, 3, 6]), tokens, *scales)
    up = t.int8s(8, 9), t.int8s(3, 9, 128), t.scales(0.005, 3, 128), t.scales(0.005, 8)
    back = t.int8s(3, 9, 64), t.scales(0.001, 3, 9)
    yield Case("MLPs", atb.GmmDeqSwigluQuantGmmDeqParam(weight_up_permute_type=1), *up, ends, *back)
    dense = up[0], up[1][0], up[2][0], up[3], back[0][0], back[1][0]
    yield Case("one MLP", atb.MmDeqSwigluQuantMmDeqParam(weight_up_permute_type=1), *dense)
    accum = t(3, 5, 35, dtype=torch.float32)
    yield Case("added in place", atb.GroupedMatmulInplaceAddParam(), t(5, 140), t(140, 35), t.ints([3, 3, 140]), accum)


@group(torch.float32)
def gating(t: Tensors) -> Iterator[Case]:
    experts, positions = t.below(7, 60), t.ints(range(60))
    yield Case("counted", atb.GatingParam(3, 8), experts, positions)
    yield Case("not counted", atb.GatingParam(), experts, positions)
    yield Case("some experts", atb.GatingParam(2, 8, True, [5, 7, 1]), experts, positions)
    yield Case("no tokens", atb.GatingParam(2, 8), t.ints([]), t.ints([]))


@group()
def group_topk(t: Tensors) -> Iterator[Case]:
    positions = t.ints(range(1024))
    yield Case("by the largest", atb.GroupTopkParam(8, 3), t(33, 40), positions, exact=True)
    yield Case("by a sum", atb.GroupTopkParam(4, 1, "SUM_MULTI_MAX", 2), t(33, 12), positions, exact=True)


@group()
def fa_update(t: Tensors) -> Iterator[Case]:
    for parts in (1, 5):
        yield Case(f"{parts} parts", atb.FaUpdateParam(sp=parts), t(parts, 7, dtype=torch.float32), t(parts, 7, 21))


@group()
def block_copy(t: Tensors) -> Iterator[Case]:
    indices = t.ints([6, 0, 2]), t.ints([1, 4, 3, 5]), t.ints([2, 2, 3])
    yield Case("forks", atb.BlockCopyParam(), t(7, 4, 2, 9), t(7, 4, 2, 5), *indices, exact=True)
    caches = (t.below(100, 7, 4, 2, 9, dtype=torch.int8) for _ in "kv")
    yield Case("int8", atb.BlockCopyParam(), *caches, *indices)
