"""A sequence's result has the same bits, whatever the batch, the thread count and the division into steps."""

from functools import partial

import pytest
import torch

import atb_py as atb
from atb_py.check.case import FLOATS, Tensors

from helpers import bits, every_group, ints, randn, threads

every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


@every_group
def test_any_thread_count(group):
    def run(count):
        with threads(count):
            cases = group.make(Tensors(group.dtypes[0], torch.device("cpu")))
            return {case.name: bits(case.function(*case.tensors)) for case in cases}

    alone, shared = run(1), run(5)
    assert [name for name in alone if alone[name] != shared[name]] == []


@every_float
def test_any_batch(dtype):
    t = partial(randn, dtype=dtype)
    weight, gamma, y = t(70, 1610), t(1610), t(46, 46)
    by_rows = {
        "linear": lambda x: atb.linear(x, weight),
        "packed linear": atb.graph(lambda x: atb.swiglu(atb.linear(x, weight))),
        "rms_norm": lambda x: atb.rms_norm(x, gamma),
        "layer_norm": atb.layer_norm,
        "softmax": atb.softmax,
        "swiglu": atb.swiglu,
        "trig": lambda x: atb.trig(x * 1e3)[2],
        "chain": atb.graph(lambda x: (x * gamma).tanh() + x.exp()),
        "rope": lambda x: atb.rope(x, None, x[:, :46], x[:, 46:92]),
        "rope_matrix": lambda x: atb.rope_matrix(x[:, :46], y, x[:, 46:92], x[:, 92:138]),
    }
    x = t(300, 1610)
    for name, function in by_rows.items():
        pieces = [function(piece) for piece in x.split([1, 2, 6, 7, 284])]
        assert bits(torch.cat(pieces)) == bits(function(x)), name


def test_a_batch_of_one_is_fused_and_so_rounded_like_any_other():
    weight, gamma, x = (randn(*shape, dtype=torch.bfloat16) for shape in ((64, 64), (64,), (3, 64)))

    def block(x, gamma):
        return atb.linear(x, weight) + x + x, x * gamma.sigmoid()

    alone, together = atb.graph(block)(x[:1], gamma), atb.graph(block)(x, gamma)
    assert bits(alone) == bits([y[:1] for y in together])


@every_float
@pytest.mark.parametrize("window", [None, 150])
def test_attention_in_any_steps_beside_any_other_sequence(dtype, window):
    q, caches = randn(600, 4, 24, dtype=dtype), randn(2, 40, 16, 2, 24, dtype=dtype)
    table = torch.arange(40)[None]
    attend = partial(atb.paged_attention, window=window)

    def step(first, end):
        return attend(q[first:end], *caches, table, ints([end]), query_start_loc=ints([0, end - first]))

    whole = step(0, 600)
    cuts = [0, 1, 127, 130, 400, 598, 599, 600]
    for count in (1, 7):
        with threads(count):
            assert bits(torch.cat(list(map(step, cuts, cuts[1:])))) == bits(whole)

    tables = torch.cat([table.flip(1), table])
    mixed = attend(torch.cat([q[:9], q[590:]]), *caches, tables, ints([33, 600]), query_start_loc=ints([0, 9, 19]))
    assert bits(mixed[9:]) == bits(whole[590:])
    assert bits(atb.self_attention(q, *caches.flatten(1, 2)[:, :600], ints([600]), causal=True, window=window)) == bits(
        whole
    )
