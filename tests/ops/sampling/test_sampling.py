"""The samplers and Sort, against ATB's rules written out as loops, and against the C library's generator."""

import ctypes
import math
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import atb_py as atb
from atb_py.ops.sampling.uniforms import glibc_rand

from helpers import assert_close, forward, ints, kernels, randn, refused, seeded


def libc_rand(seed, count):
    libc = ctypes.CDLL("libc.so.6")
    libc.srand(ctypes.c_uint(seed))
    return [libc.rand() for _ in range(count)]


def uniforms(seed, count):
    return [value / (2**31 - 1) for value in libc_rand(seed, count)]


@pytest.mark.parametrize("seed", [0, 1, 12345, 2**31 - 1, 2**31, 2**31 + 1, 2**32 - 1])
def test_draws_are_those_of_glibc(seed):
    assert glibc_rand(seed, 600) == libc_rand(seed, 600)


def sample(probs, p, *, topk=None, k=None, u=None, noise=None):
    """One row. Gives the token, and the logs of the kept shares."""
    order = sorted(range(len(probs)), key=lambda i: -probs[i])
    order = order[:topk] if k is None else [i for i in order if probs[i] >= probs[order[min(k, len(order) - 1)]]]
    sums = list(accumulate(probs[i] for i in order))
    count = max(sum(c < p if noise is None else c <= p for c in sums), 1)
    mass = sums[count - 1]
    if noise is None:
        place = next(i for i in range(count) if sums[i] >= u * mass)
    else:
        place = max(range(count), key=lambda i: probs[order[i]] / noise[i])
    return order[place], [math.log(probs[i] / mass) for i in order[:count]]


@pytest.mark.parametrize("mode", range(5))
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("width", "sharpness"), [(5, 1.0), (300, 2.0), (2500, 0.3)])
def test_topk_topp(mode, dtype, width, sharpness):
    probs = (randn(8, width) * sharpness).softmax(1).to(dtype)
    k = ints([0, 1, 3, 40, 200, width - 1, width, 2**31 - 1])[:, None]
    p = torch.tensor([0.9, 1, 0.9, 0.95, 1, 0, 0.5, 2], dtype=dtype)[:, None]
    noise, u, seeds = (randn(8, width).abs() + 0.01).to(dtype), randn(8, 1).sigmoid(), list(range(11, 19))
    param = atb.TopkToppSamplingParam(mode, seeds, 7, topk=width - 2, log_probs_size=20)
    inputs = [[probs, p], [probs, k, p], [probs, k, p, noise], [probs, k, p, u], [probs, k, p, noise]][mode]
    token, prob, *log_probs = forward(param, *inputs)
    assert kernels(atb.Operation(param), *inputs) == ["topk_topp_sampling"]
    assert (token.dtype, token.shape, len(log_probs)) == (torch.int32, (8, 1), mode >= 3)
    assert torch.equal(prob, probs.gather(1, token.long()))

    for row in range(8):
        cut = {"k": k[row].item()} if mode else {"topk": width - 2}
        draws = {0: uniforms(7, 8)[row], 1: uniforms(seeds[row], 1)[0], 3: u[row].item()}
        draw = {"u": draws[mode]} if mode in draws else {"noise": noise[row].tolist()}
        expected, logs = sample(probs[row].tolist(), p[row].item(), **cut, **draw)
        assert token[row] == expected
        if log_probs:
            assert_close(log_probs[0][row], torch.tensor([*logs, *[-9999] * 20][:20], dtype=torch.float64))


@pytest.mark.parametrize(
    ("mode", "k", "p", "kept"),
    [(3, 9, 0.8, 2), (3, 9, 0.75, 1), (4, 9, 0.75, 2), (3, 9, 0.1, 1), (3, 1, 2.0, 2), (3, 2, 2.0, 4)],
    ids=["the crossing token goes", "c < p", "c <= p", "one stays", "k + 1 stay", "and their ties"],
)
def test_what_atb_keeps(mode, k, p, kept):
    probs = torch.tensor([[0.125, 0.5, 0.125, 0.25, 0.0]])
    draw = torch.ones(1, 1 if mode == 3 else 5)
    *_, logs = forward(atb.TopkToppSamplingParam(mode, log_probs_size=5), probs, ints([[k]]), torch.tensor([[p]]), draw)
    assert (logs > -9999).sum() == kept


def test_a_nan_is_not_hidden():
    _, prob = forward(atb.TopkToppSamplingParam(topk=2), torch.tensor([[0.5, torch.nan, 0.5]]), torch.ones(1, 1))
    assert prob.isnan().all()


def test_bad_calls_are_named():
    probs, p = torch.ones(2, 4) / 4, torch.ones(2, 1)
    with refused("topk: expected at most the 4 columns"):
        forward(atb.TopkToppSamplingParam(), probs, p)
    with refused("rand_seeds: expected one for each row"):
        forward(atb.TopkToppSamplingParam(1, [1]), probs, ints([[1], [1]]), p)
    with refused("k: expected a count of at least 0, got -1 at index 1"):
        forward(atb.TopkToppSamplingParam(2), probs, ints([[1], [-1]]), p, probs)


@pytest.mark.parametrize("mass", [1, 0.6, 1.7])
def test_multinomial_holds_every_row_to_the_same_numbers_and_does_not_normalise(mass):
    operation, draws = atb.Operation(atb.MultinomialParam(64, 3)), uniforms(3, 64)
    for batch in (1, 2, 9):
        probs = (mass * randn(batch, 500).softmax(1)).half()
        for weights, row in zip(probs.tolist(), operation.forward([probs])[0].tolist(), strict=True):
            sums = torch.tensor(list(accumulate(weights))).half().tolist()
            assert row == [next((i for i, c in enumerate(sums) if c >= u), 0) for u in draws]


def test_multinomial_takes_the_seed_0xffffffff_from_the_clock_in_every_call(monkeypatch):
    probs, builder = torch.full((1, 64), 1 / 64), atb.Builder()
    builder.mark_output(builder.add_node([builder.add_input("p")], atb.MultinomialParam(8, 2**32 - 1)).get_output(0))
    graph = builder.build()
    for milliseconds in (5, 6):
        monkeypatch.setattr("time.time_ns", lambda now=milliseconds: now * 10**6)
        assert graph.forward([probs])[0].tolist() == forward(atb.MultinomialParam(8, milliseconds), probs)[0].tolist()


def test_multinomial_passes_kolmogorov_smirnov():
    probs, count = torch.tensor([[0.0, 0.5, 0.0, 0.125, 0.375, 0.0]]), 20_000
    shares = forward(atb.MultinomialParam(count), probs)[0][0].bincount(minlength=6) / count
    assert (shares.cumsum(0) - probs[0].cumsum(0)).abs().max() < 1.63 / count**0.5
    assert not shares[probs[0] == 0].any()


@seeded
@given(st.lists(st.floats(width=16, allow_nan=False), min_size=1, max_size=40), st.integers(1, 9), st.data())
def test_sort(values, repeats, data):
    values *= repeats
    count = data.draw(st.integers(1, len(values)))
    best, places = forward(atb.SortParam([count]), torch.tensor([values], dtype=torch.float16))
    order = sorted(range(len(values)), key=lambda i: -values[i])[:count]
    assert (places.dtype, places.tolist(), best.tolist()) == (torch.int32, [order], [[values[i] for i in order]])
