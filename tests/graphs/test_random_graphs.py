"""Fused = unfused = torch, with and without reuse of the arena."""

import pytest
import torch
from hypothesis import given, settings

from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.passes import Options

from helpers import assert_close, bits, seeded
from random_graphs import OURS, TORCH, arguments, recipes


def outcome(function, tokens, dtype, compute_in=None):
    """The results, and the arguments that the function may write."""
    tensors = arguments(tokens, dtype, compute_in)
    return [*function(**tensors), tensors["total"], tensors["keys"], tensors["values"]]


def truth(recipe, tokens, dtype):
    return outcome(recipe.function(TORCH, dtype, torch.float64), tokens, dtype, torch.float64)


def graph(recipe, dtype, **options):
    return FunctionGraph(recipe.function(OURS, dtype), Options(**options))


@settings(seeded, max_examples=50)
@given(recipes)
def test_in_float32(recipe):
    dtype = torch.float32
    for fuse in (True, False):
        planned = graph(recipe, dtype, fuse=fuse)
        # The second size makes the token count symbolic, and the rest reuse that program where they may.
        for tokens in (3, 5, 23, 1) if fuse else (1,):
            assert_close(results := outcome(planned, tokens, dtype), truth(recipe, tokens, dtype))
            if tokens == (23 if fuse else 1):
                assert bits(results) == bits(
                    outcome(graph(recipe, dtype, fuse=fuse, reuse_memory=False), tokens, dtype)
                )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fusion_does_not_raise_the_error_in_16_bits(dtype):
    errors = []

    @settings(seeded, max_examples=20)
    @given(recipes)
    def measure(recipe):
        expected = torch.cat([x.flatten() for x in truth(recipe, 200, dtype)])
        results = (outcome(graph(recipe, dtype, fuse=fuse), 200, dtype) for fuse in (True, False))
        fused, unfused = ((torch.cat([x.flatten() for x in result]) - expected).norm() for result in results)
        # Other roundings make other errors, which in one graph may by chance be a little larger.
        assert fused <= 1.1 * unfused
        errors.append((fused, unfused))

    measure()
    fused, unfused = map(sum, zip(*errors, strict=True))
    assert fused < unfused
