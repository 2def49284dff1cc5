"""A function that needs plain ints gets them. A failure of ours on a symbolic size is never hidden."""

import json
from unittest import mock

import numpy as np
import pytest
import torch

import atb_py as atb
from atb_py.check.case import LAYOUTS, Tensors
from atb_py.graphs.planning.symbolic import History
from atb_py.ops.norms.softmax import Softmax

from helpers import assert_close, every_group, randn, refused


class NotAnInt(Exception):
    pass


def insist_on_an_int(n):
    if not isinstance(n, int):
        raise NotAnInt
    return n


@pytest.mark.parametrize(
    "of_size",
    [
        insist_on_an_int,
        lambda n: n.bit_length(),
        lambda n: n << 1,
        lambda n: int(f"{n:d}"),
        lambda n: int(str(n)),
        lambda n: {"2": 1, "3": 2, "5": 3}[str(n)],
        lambda n: len(json.dumps([n])),
        lambda n: float(np.sqrt(n)),
    ],
)
def test_a_function_that_needs_ints_is_compiled_for_each_size(of_size):
    def function(x):
        return x * of_size(x.shape[0])

    graph = atb.graph(function)
    for rows in (2, 3, 5, 3):
        x = randn(rows, 2)
        assert_close(graph(x), function(x.double()))


def test_explain_says_why_sizes_stay_fixed():
    graph = atb.graph(lambda x: x * x.shape[0].bit_count())
    assert "these sizes alone" not in graph.explain(randn(2))
    assert "these sizes alone, as symbolic ones gave AttributeError: 'Size' object" in graph.explain(randn(3))


def test_a_size_may_be_an_attribute_of_a_call():
    graph = atb.graph(lambda x: atb.rms_norm(atb.softmax(x, x.shape[0] - 2), eps=x.shape[0]))
    for rows in (2, 3):
        x = randn(rows, 4)
        assert_close(graph(x), torch.nn.functional.rms_norm(x.double().softmax(rows - 2), [4], eps=rows))


def test_a_functions_own_error_tells_of_real_sizes():
    def function(x):
        if x.shape[0] > 2:
            raise ValueError(f"too many rows: {x.shape[0]!r}")
        return x.view(2, 2)

    graph = atb.graph(function)
    graph(randn(2, 2))
    with pytest.raises(ValueError, match="too many rows: 3") as raised:
        graph(randn(3, 2))
    assert raised.value.__context__ is None
    with refused(r"\[1, 2\]"):
        graph(randn(1, 2))


@pytest.mark.parametrize("stage", ["infer", "lower"])
def test_an_op_that_fails_on_a_symbol_is_not_hidden(stage):
    right = getattr(Softmax, stage)

    def wrong(*arguments):
        insist_on_an_int(arguments[-1].shape[0])
        return right(*arguments)

    graph = atb.graph(atb.softmax)
    with mock.patch.object(Softmax, stage, wrong):
        graph(randn(2, 4))
        with pytest.raises(NotAnInt):
            graph(randn(3, 4))


def test_a_row_of_the_table_that_fails_on_a_symbol_is_not_hidden():
    graph = atb.graph(lambda x: x.split(x.shape[0]))
    graph(randn(2))
    min_of_ints_alone = mock.patch("atb_py.graphs.tracing.table.views.min", int.__and__, create=True)
    with min_of_ints_alone, pytest.raises(TypeError, match="Size"):
        graph(randn(3))


def test_a_pass_that_fails_on_a_symbol_is_not_hidden():
    graph = atb.graph(lambda x: x + 1)
    with mock.patch("atb_py.graphs.passes.remove_dead", lambda graph: insist_on_an_int(graph.inputs[0].shape[0])):
        graph(randn(2))
        with pytest.raises(NotAnInt):
            graph(randn(3))


@pytest.mark.parametrize("layout", LAYOUTS)
@every_group
def test_every_op_takes_a_symbol_for_every_size_and_stride(group, layout, monkeypatch):
    monkeypatch.setattr(History, "groups", lambda self: [i if n else None for i, n in enumerate(self.last)])
    cases = list(group.make(Tensors(group.dtypes[0], torch.device("cpu"), layout)))
    plans = {case.name: atb.graph(case.function).setup(case.tensors) for case in cases}
    assert plans
    assert {name: plan._program.fixed_because for name, plan in plans.items() if plan._program.fixed_because} == {}
