"""Scatters and ATB's sampler are kernels on CUDA. The case list holds their usual values to float64."""

import pytest
import torch

import atb_py as atb
from atb_py.check.case import Case
from atb_py.check.compare import worst_error

from helpers import ints, kernels, randn
from simulated import ON_ASCEND

pytestmark = pytest.mark.skipif(ON_ASCEND, reason="the kernels serve CUDA alone")


def test_of_repeated_writes_the_last_stays_and_a_bad_index_is_skipped():
    graph, x = atb.graph(lambda x, at, values: x.scatter(1, at, values)), torch.zeros(2, 4)
    at, values = torch.tensor([[1, 2] * 150 + [4], [-1] * 300 + [0]]), torch.arange(602.0).view(2, 301)
    assert graph(x, at, values).tolist() == [[0, 298, 299, 0], [601, 0, 0, 0]]
    assert kernels(graph, x, at, values) == ["strided_copy", "elementwise", "scatter"]


@pytest.mark.parametrize(("dtype", "total"), [(torch.bfloat16, 556), (torch.int8, 44), (torch.int64, 556)])
def test_a_sum_is_rounded_once(dtype, total):
    """In bf16, 256 + 1 is 256."""
    x = torch.tensor([[256, 7]]).to(dtype)
    adding = atb.Operation(atb.ScatterElementsV2Param(reduction="add"))
    adding.forward([x, ints([[0] * 300 + [2]]), torch.ones(1, 301, dtype=dtype)])
    assert x.tolist() == [[total, 7]]


@pytest.mark.parametrize("kind", [3, 4], ids=["by a uniform number", "by noise"])
def test_the_sampler_ranks_ties_and_long_shortlists(kind):
    """The first row is all ties, and the others are cut by k, by p, and by neither."""
    probs = (randn(4, 1100) * torch.tensor([[0], [1], [3], [1]])).round(decimals=1).softmax(1)
    k, p = ints([[3], [40], [5000], [5000]]), torch.tensor([[0.5001], [2], [0.7], [2]])
    inputs = probs, k, p, torch.full((4, 1), 0.83) if kind == 3 else randn(4, 1100).abs()
    param = atb.TopkToppSamplingParam(kind, log_probs_size=1200)
    assert worst_error(Case("", param, *inputs)) <= 1
    assert [launch.kernel for launch in atb.Operation(param).setup(inputs).launches] == ["shortlist", "ranked_draw"]
