from dataclasses import replace

import torch
from torch.nn.functional import silu

import atb_py as atb
from atb_py.check.case import Tensors
from atb_py.tiling.attention.rope import RopeTiling
from atb_py.tiling.linear.linear import LinearTiling

from helpers import bits, every_group, ints, randn, refused


@every_group
def test_sound_kernels_raise_no_alarm(group):
    for dtype in group.dtypes[:2]:
        case = next(iter(group.make(Tensors(dtype, torch.device("cpu"), "dense"))))
        expected = bits(atb.graph(case.function)(*(x.clone() for x in case.tensors)))
        assert bits(atb.graph(case.function).debug(*case.tensors)) == expected


def test_the_first_nan_is_named_even_inside_a_fusion():
    graph = atb.graph(lambda x: (x - 2).log().exp() + 1)
    x = torch.tensor([3.0, 1.0])
    assert len(graph.setup([x]).launches) == 1
    with refused(r"Log \(node 'Log_1'\): gives NaN at \[1\]$"):
        graph.debug(x)
    with refused("Sub_0.*x holds NaN"):
        graph.debug(x * torch.nan)


def test_a_custom_op_runs_once_and_can_be_the_cause():
    calls = []
    root = atb.custom_op(lambda x: calls.append(x) or x.sqrt(), infer=lambda x: x)
    with refused("<lambda>_1.*gives NaN"):
        atb.graph(lambda x: root(-x) * 2).debug(torch.ones(2))
    assert len(calls) == 1


def spoil(monkeypatch, tiling, change):
    tile = tiling.tile
    monkeypatch.setattr(tiling, "tile", lambda self, platform: change(tile(self, platform)))


def test_a_fault_in_a_fused_kernel_is_named(monkeypatch):
    spoil(monkeypatch, LinearTiling, lambda tiling: replace(tiling, bias=None) if tiling.gated else tiling)
    first, gate, up, bias = randn(23, 23), randn(32, 23), randn(32, 23), randn(32)

    @atb.graph
    def mlp(x):
        x = atb.linear(x, first)
        return (silu(atb.linear(x, gate, bias)) * atb.linear(x, up, bias)).softmax(1)

    with refused(r"node 'Mul_4'\): diverges at \d+ of 96 elements, run as Linear \(node 'Linear_1..Mul_4'\)"):
        mlp.debug(randn(3, 23))


def test_a_wrong_write_is_named(monkeypatch):
    spoil(monkeypatch, RopeTiling, lambda tiling: replace(tiling, v=None, value_cache=None))

    @atb.graph
    def store(q, k, v, cos, sin, keys, values, slots):
        atb.reshape_and_cache(atb.rope(q, k, cos, sin)[1], v, keys, values, slots)

    heads, caches = randn(3, 1, 3, 14).unbind(), torch.zeros(2, 2, 4, 3, 14).unbind()
    with refused("ReshapeAndCache.*diverges at 42 of"):
        store.debug(*heads, randn(1, 14), randn(1, 14), *caches, ints([5]))
