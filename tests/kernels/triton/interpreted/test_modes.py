"""What has no Triton kernel runs its reference, and is never read as something else."""

from dataclasses import dataclass, replace

import torch

import atb_py as atb
from atb_py.check.case import Case
from atb_py.check.compare import worst_error
from atb_py.kernels.accelerator.backend import kernel_named
from atb_py.tiling.trig import TrigTiling

from helpers import ints, kernels, randn


def test_a_head_too_wide_for_the_kernel_runs_the_reference():
    graph, qkv = atb.graph(atb.attention), [randn(1, 1, 3, 300) for _ in "qkv"]
    assert kernels(graph, *qkv) == ["torch: Attention"]
    assert worst_error(Case("", graph, *qkv)) <= 1


def test_a_fusion_declines_where_its_result_has_no_kernel():
    def inputs(width):
        return [*randn(2, 3, 1, width), *randn(2, 3, width), *randn(2, 1, 4, 1, width), ints([0, 1, 2])]

    def write(q, k, cos, sin, keys, values, slots):
        rotated_q, rotated_k = atb.rope(q, k, cos, sin)
        return rotated_q, *atb.reshape_and_cache(rotated_k, k, keys, values, slots)

    graph = atb.graph(write)
    assert kernels(graph, *inputs(64)) == ["rope"]
    assert "has no kernel for the result" in graph.explain(*inputs(2048))
    assert worst_error(Case("", graph, *inputs(2048))) <= 1


def test_a_field_that_the_kernel_does_not_read_is_refused():
    @dataclass(frozen=True, kw_only=True)
    class Extended(TrigTiling):
        phase: atb.TensorSpec | None = None
        gain: float = 1.0

    x = atb.TensorSpec((4,), torch.float32)
    plain, supports = Extended(x=x, sin=x, cos=x, tan=x), kernel_named("trig").supports
    assert supports(plain)
    assert not supports(replace(plain, phase=x))
    assert not supports(replace(plain, gain=0.0))


def test_a_plan_with_a_users_function_is_not_captured(vendor):
    @atb.custom_op
    def scaled(x):
        return x * 2

    x = randn(4)
    again = atb.graph(lambda x: scaled(x) + 1).setup([x]).bind([x])
    for _ in range(3):
        assert torch.equal(again()[0], x * 2 + 1)
        x += 1
    assert not vendor.graphs
