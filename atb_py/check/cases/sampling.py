"""TopkToppSampling, Multinomial and Sort."""

from collections.abc import Iterator
from math import inf, nan

import torch

import atb_py as atb
from atb_py.check.case import Case, Tensors, group


def _probabilities(t: Tensors, batch: int, width: int, sharpness: float) -> torch.Tensor:
    return t.floats((torch.randn(batch, width, generator=t.random) * sharpness).softmax(1))


@group()
def topk_topp_sampling(t: Tensors) -> Iterator[Case]:
    for batch, width, sharpness in ((3, 1, 1), (4, 37, 2), (4, 3001, 0.5), (2, 3001, 4), (0, 9, 1)):
        probs, noise = _probabilities(t, batch, width, sharpness), t.floats(t(batch, width).abs())
        k, p = t.below(width + 2, batch, 1), t.floats([[0.9], [0.3], [1.5], [0.0]])[:batch]
        u = t.place(torch.rand(batch, 1, generator=t.random))
        size = f"{batch} x {width}, sharpness {sharpness}"
        yield Case(f"single, {size}", atb.TopkToppSamplingParam(0, rand_seed=5, topk=(width + 1) // 2), probs, p)
        yield Case(f"seeds, {size}", atb.TopkToppSamplingParam(1, list(range(batch))), probs, k, p)
        yield Case(f"noise, {size}", atb.TopkToppSamplingParam(2), probs, k, p, noise)
        yield Case(f"u, log-probs, {size}", atb.TopkToppSamplingParam(3, log_probs_size=50), probs, k, p, u)
        yield Case(f"noise, log-probs, {size}", atb.TopkToppSamplingParam(4, log_probs_size=5), probs, k, p, noise)


@group()
def multinomial(t: Tensors) -> Iterator[Case]:
    for batch, width, samples in ((3, 1, 2), (4, 37, 1), (9, 3001, 64), (0, 9, 1)):
        yield Case(f"{batch} x {width}", atb.MultinomialParam(samples, 7), _probabilities(t, batch, width, 2))
    yield Case("special values", atb.MultinomialParam(3), t.floats([[0, 0], [nan, 1], [-1, 2], [inf, 1], [0, 1]]))


@group()
def sort(t: Tensors) -> Iterator[Case]:
    for shape, count in (((1,), 1), ((2, 3, 37), 37), ((5, 3001), 8), ((2, 3001), 700), ((0, 9), 2)):
        yield Case(f"{count} of {shape}", atb.SortParam([count]), t(*shape), exact=True)
    yield Case("special values", atb.SortParam([6]), t.floats([-inf, -0.0, nan, 0.0, inf, nan]), exact=True)
    yield Case("torch's, along the first axis", atb.graph(lambda x: tuple(x.topk(3, 0))), t(37, 2), exact=True)
