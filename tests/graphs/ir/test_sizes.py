"""Symbolic sizes and their guards: changing shapes never give a stale result."""

import math
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import atb_py as atb
from atb_py.graphs.ir.sizes import Symbols, evaluate

from helpers import assert_close, randn, refused, seeded


def test_new_token_counts_are_not_traced_again():
    traces, weight = [], randn(8, 8)

    @atb.graph
    def block(x):
        traces.append(x)
        return atb.linear(atb.rms_norm(x.view(x.shape[0], -1, 4)).flatten(1), weight) + x

    for rows in (3, 4, 1, 9, 200, 2):
        assert block(randn(rows, 8)).shape == (rows, 8)
    assert len(traces) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] > 4 else -x,
        lambda x: x * 2 if x.shape[0] == x.shape[1] else -x,
        lambda x: x * 2 if x.shape[0] % 2 else -x,
        lambda x: x * 2 if x.shape[0] in {1, 5, 6} else -x,
        lambda x: x * {(5, 4): 2, (6, 6): 3}.get(x.shape, 4),
        lambda x: x * 2 if x.numel() else x + 1,
        lambda x: x / math.sqrt(x.shape[1]) + x.shape[0] - x.shape[1] ** 0.5,
        lambda x: x + torch.arange(x.shape[1]) + torch.ones(x.shape),
        lambda x: (x[2:5], x[-3:], x[::2], x[: x.shape[0] // 2], x[:, x.shape[1] - 1]),
        lambda x: (x.squeeze(), x.T.reshape(-1), x[:, :2].flatten(), x.split(2, 1), x.chunk(2, 1)),
        lambda x: (x + x[:1] if len(x) else x, x.shape[0], [x * i for i in range(x.shape[1])]),
    ],
)
def test_whatever_a_function_concludes_from_a_size_is_guarded(function):
    graph = atb.graph(function)
    for shape in [(2, 2), (3, 3), (6, 6), (5, 4), (1, 4), (4, 4), (0, 4), (7, 1), (5, 4), (2, 6), (1, 1)]:
        x = randn(*shape)
        assert_close((x, graph(x)), (x, function(x.double())))


def test_windows_and_halves_of_new_lengths_are_not_traced_again():
    traces = []

    def windows(x):
        traces.append(x)
        return x.unfold(1, 3, 2).reshape(x.shape[0], -1) * 2, x[:, : x.shape[1] // 2] + 1

    graph = atb.graph(windows)
    for shape in [(2, 7), (3, 12), (1, 9), (5, 30), (2, 4)]:
        x = randn(*shape)
        assert_close(graph(x), windows(x))
    assert sum(type(x) is not torch.Tensor for x in traces) == 2


def test_sizes_that_were_equal_may_part():
    add = atb.graph(lambda x, y: x + y)
    for rows, others in [(2, 2), (3, 3), (4, 1), (1, 5), (1, 1), (6, 6)]:
        x, y = randn(rows, 2), randn(others, 2)
        assert torch.equal(add(x, y), x + y)
    with refused(r"broadcasts with \[3, 2\], got float32\[4, 2\]"):
        add(randn(3, 2), randn(4, 2))


def test_strides_may_change_too():
    flat, memory = atb.graph(lambda x: x.flatten() * 2), randn(500)
    for rows, strides in [(2, (8, 2)), (3, (12, 3)), (3, (9, 2)), (4, (0, 1)), (4, (1, 4)), (5, (5, 1)), (1, (7, 0))]:
        x = memory.as_strided((rows, 4), strides, 3)
        assert torch.equal(flat(x), x.flatten() * 2)


_OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max, operator.ge]
_expressions = st.recursive(
    st.sampled_from(["a", "b", -2, 1, 2, 6]), lambda inner: st.tuples(st.sampled_from(_OPERATORS), inner, inner)
)


def compute(expression, a, b):
    if not isinstance(expression, tuple):
        return {"a": a, "b": b}.get(expression, expression)
    function, left, right = expression
    return function(compute(left, a, b), compute(right, a, b) or 1)


@settings(seeded, max_examples=80)
@given(_expressions, st.integers(1, 6), st.integers(1, 6))
def test_a_size_is_right_wherever_its_guards_hold(expression, a, b):
    symbols = Symbols()
    size = compute(expression, symbols.new(a), symbols.new(b))
    assert symbols.admit([a, b])
    for values in filter(symbols.admit, [[i, j] for i in range(1, 7) for j in range(1, 7)]):
        assert evaluate(size, values) == compute(expression, *values)
