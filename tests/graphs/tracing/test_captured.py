"""Tensors that a graph captures are snapshots, unless it writes them."""

import weakref

import pytest
import torch
import torch.nn.functional as F

import atb_py as atb

from helpers import assert_close, ints, randn, refused

ACCUMULATE = atb.Operation(atb.LinearParam(has_bias=False, en_accum=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_plan_sees_the_values_of_the_first_call(dtype):
    gate, up, shift = weights = [randn(*shape, dtype=dtype) for shape in ((33, 7), (7, 33), (7,))]

    def block(x, gate, up, shift):
        return F.silu(F.linear(x + shift, gate)) * ((x + shift) @ up) if x.dim() > 1 else x * gate + (x @ up)[:, None]

    graph, originals = atb.graph(lambda x: block(x, gate, up, shift)), [weight.double() for weight in weights]
    graph(randn(2, 7))
    for weight in weights:
        weight.zero_()
    for x in (randn(2, 7), randn(5, 7), randn(2, 3, 7), randn(7, 4).T, randn(7)):
        assert_close(graph(x), block(x.double(), *originals))


def test_what_torch_computes_from_a_captured_tensor_never_mixes_old_and_new_values():
    gamma = torch.ones(2)
    graph = atb.graph(lambda x: x * (gamma + 1))
    assert graph(torch.ones(2)).tolist() == [2, 2]
    assert graph(torch.ones(1, 2)).tolist() == [[2, 2]]
    gamma.zero_()
    assert graph(torch.ones(2)).tolist() == [2, 2]
    with refused("captured tensor.*changed since the graph's first call"):
        graph(torch.ones(1, 1, 2))


def test_a_new_view_of_a_changed_tensor_is_refused():
    table = torch.ones(4)
    graph = atb.graph(lambda x: x * table[: len(x)])
    graph(torch.ones(2))
    table.zero_()
    with refused("captured tensor.*changed since the graph's first call"):
        graph(torch.ones(3))


def test_a_nested_graph_keeps_its_snapshot():
    weight = torch.ones(1)
    inner = atb.graph(lambda x: x * weight)
    inner(torch.ones(1))
    weight.zero_()
    assert atb.graph(lambda x: inner(x) + 1)(torch.ones(1)).item() == 2


def test_the_graph_lets_go_of_the_original():
    holder = [randn(40, 40)]
    original, graph = weakref.ref(holder[0].untyped_storage()), atb.graph(lambda x: atb.linear(x, holder[0]))
    x = randn(2, 40)
    first = graph(x)
    holder.clear()
    assert original() is None
    assert torch.equal(graph(x), first)


def test_the_arguments_of_a_unit_call_are_never_constants():
    x, weight = torch.ones(1, 2), torch.ones(3, 2)
    atb.linear(x, weight)
    assert atb.linear(x, weight.mul_(2)).tolist() == [[4, 4, 4]]


def test_a_written_tensor_stays_live():
    caches = torch.zeros(2, 1, 3, 1, 1)

    @atb.graph
    def append(k, slots):
        atb.reshape_and_cache(k, -k, caches[0], caches[1], slots)
        return caches[0] + k

    append(torch.ones(1, 1, 1), ints([0]))
    caches[0, 0, 2] = 5
    assert append(torch.full((1, 1, 1), 2.0), ints([1])).flatten().tolist() == [3, 4, 7]
    assert caches[1].flatten().tolist() == [-1, -2, 0]


@pytest.mark.parametrize("read", [lambda t: t * 2, lambda t: t[0].half(), atb.rms_norm])
def test_a_written_tensor_is_read_anew_on_each_call(read):
    total = torch.zeros(1, 2)

    @atb.graph
    def step(x):
        ACCUMULATE.forward([x, torch.eye(2), total])
        return x + read(total)

    rows = randn(3, 1, 2)
    for x, so_far in zip(rows, rows.cumsum(0), strict=True):
        assert_close(step(x), x + read(so_far))


@pytest.mark.parametrize("read", [lambda t: t * 2, lambda t: t.tolist()[0][0], atb.softmax])
def test_a_written_tensor_cannot_be_read_behind_the_graphs_back(read):
    """Until the graph writes it, torch reads it there and then, and each later call would use the stale result."""
    total = torch.zeros(1, 1)

    @atb.graph
    def step(x):
        before = read(total)
        ACCUMULATE.forward([x, x, total])
        return x + before

    with refused("captured tensor that the graph writes.*pass it as an argument"):
        step(torch.ones(1, 1))


@pytest.mark.parametrize("fuse", [True, False])
def test_reads_keep_their_side_of_a_write(fuse):
    def step(x, total):
        before, view = total * 2, total[0]
        ACCUMULATE.forward([x, x, total])
        return before + total * 2, view + 0, total

    total = torch.ones(1, 1)
    mixed, viewed, written = atb.graph(step, fuse=fuse)(torch.full((1, 1), 3.0), total)
    assert (mixed.item(), viewed.item(), total.item()) == (22, 10, 10)
    assert written is total


def test_a_written_index_is_not_taken_for_a_fixed_range():
    position = torch.tensor([0])

    @atb.graph
    def step(x):
        chosen = x[position]
        position.add_(1)
        return chosen

    assert [step(torch.tensor([5, 6, 7])).item() for _ in range(3)] == [5, 6, 7]


def test_a_node_may_read_the_tensor_that_it_writes():
    x, weight = randn(300, 300) / 10, randn(300, 300)
    truth = x.double() + x.double() @ weight.double().T
    assert_close(atb.graph(lambda x, w: ACCUMULATE.forward([x, w, x]))(x.clone(), weight), truth)
    assert_close(atb.graph(lambda x: ACCUMULATE.forward([x, x, x]))(x.clone()), x.double() + x.double() @ x.double().T)

    cache = torch.arange(4.0).view(1, 4, 1, 1)
    shift = atb.graph(
        lambda keys, values: atb.reshape_and_cache(keys[0, :3], keys[0, :3], keys, values, ints([1, 2, 3]))
    )
    assert [c.flatten().tolist() for c in shift(cache, cache.clone())] == [[0, 0, 1, 2]] * 2


def test_one_tensor_cannot_be_both_caches():
    with refused("value_cache: expected its own memory.*key_cache's"):
        atb.graph(lambda k, kv: atb.reshape_and_cache(k, k, kv, kv[:, :], ints([0])))(randn(1, 1, 1), randn(1, 2, 1, 1))
