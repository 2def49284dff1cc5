"""LLM's choice of tokens on a device, against its choice on the host."""

from math import inf, nan

import numpy as np
import pytest
import torch

import atb_py as atb
from atb_py.graphs.tracing.traced import record
from atb_py.models.generation.sampling import Sampling
from atb_py.ops.sampling.choose import Choose, Draw

from helpers import kernels, randn

SETTINGS = [
    {},
    {"seed": 0},
    {"temperature": 1e-40},
    {"temperature": 1e300, "top_k": 3},
    {"top_k": 10**12},
    {"top_p": 1e-6},
    {"min_p": 1.0},
    {"temperature": 3.0, "top_p": 0.5},
    {"temperature": 2.0, "min_p": 0.02, "top_k": 90, "top_p": 0.7},
]


@pytest.fixture(params=["kernel", "reference"])
def choose(request):
    graph = atb.graph(lambda *tensors: record(Choose(), *tensors)[0])

    def chosen(logits, draws):
        draws = torch.tensor(draws, dtype=torch.float32)
        assert kernels(graph, logits, draws) == ["choose"]
        return (graph(logits, draws) if request.param == "kernel" else Choose().reference(logits, draws)[0]).tolist()

    return chosen


@pytest.mark.parametrize("width", [5, 9001])
def test_each_token_has_its_share_of_the_unit_interval(choose, width):
    logits, draws, expected = 3 * randn(width, seed=0), [], []
    for settings in SETTINGS:
        rule = Sampling(**settings)
        with np.errstate(over="ignore"):
            ids, weights = (Sampling(top_k=1) if rule.greedy else rule).candidates(logits.numpy(), logits.max().item())
        shares = np.bincount(ids, weights, width) / weights.sum()
        likely = np.flatnonzero(shares > 1e-3)
        for token in {likely[0], likely[len(likely) // 2], likely[-1]}:
            for within in (0.1, 0.9):
                draws.append(rule.as_draw(shares[:token].sum() + within * shares[token]))
                expected.append(token)
    assert choose(logits.expand(len(draws), -1).contiguous(), draws) == expected


def test_ties_ends_and_logits_that_are_not_finite(choose):
    tied = [-inf, 2, 0, 2, -inf]
    logits = torch.tensor([*[tied] * 4, [0, nan, 1, 0, 0], [0, inf, 1, 0, 0], [-inf] * 5], dtype=torch.bfloat16)
    draws = [Draw(), Draw(1, uniform=0), Draw(1, uniform=1), Draw(1, top_k=1, uniform=0.9), Draw(), Draw(1), Draw(1)]
    assert choose(logits, draws) == [1, 1, 3, 3, -1, -1, -1]
