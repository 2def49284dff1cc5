"""A bad call says where, what was expected and what came, and writes nothing."""

import pytest
import torch

import atb_py as atb

from helpers import bits, ints, randn, refused


def test_an_error_names_the_op_the_node_the_argument_and_both_shapes():
    with refused(r"Linear \(node 'Linear_0'\): weight: expected shape \[outputs, 4\], got float32\[5, 3\]"):
        atb.linear(randn(2, 4), randn(5, 3))
    assert issubclass(atb.AtbError, RuntimeError)


@pytest.mark.parametrize(
    ("gamma", "cause"),
    [
        ([1.0] * 4, "a tensor, got list"),
        (torch.ones(4).double(), r"got float64\[4\]"),
        (torch.ones(4).int(), r"got int32\[4\]"),
        (torch.ones(4, device="meta"), "device cpu, like x, got meta"),
        (torch.ones(4).to_sparse(), "a dense tensor"),
        (torch.ones([1] * 8 + [4]), "at most 8 axes"),
    ],
)
def test_what_is_not_a_plain_tensor_is_refused(gamma, cause):
    atb.rms_norm(randn(2, 4), torch.ones(4))
    with refused(f"RmsNorm.*gamma: .*{cause}"):
        atb.rms_norm(randn(2, 4), gamma)


@pytest.mark.parametrize("left", [0, 1 << 20])
@pytest.mark.parametrize("place", ["x", "out", "workspace", "a captured tensor"])
def test_a_tensor_whose_storage_was_freed_or_shrunk_is_refused(place, left):
    """Views far into their storage, whose pointers are not null even when it is gone."""
    x, out, captured = (randn(2, 1 << 18)[1] for _ in range(3))
    workspace = torch.empty(2, 1 << 24, dtype=torch.uint8)[1]
    plan = atb.graph(atb.softmax).setup([x])
    plan.execute([x], out=[out], workspace=workspace)
    {"x": x, "out": out, "workspace": workspace}.get(place, captured).untyped_storage().resize_(left)

    def calls():
        atb.graph(lambda x: x + captured)(randn(1))
        plan.execute([x], out=[out], workspace=workspace)

    with refused(f"{place}: .*storage was freed or shrunk"):
        calls()


def test_out_needs_room_only_for_its_own_layout():
    """The result is a strided input, written in place, which reaches further than its dense copy."""
    x, total, out = torch.ones(2, 2), torch.zeros(2, 100)[:, :2], torch.empty(2, 2)
    plan = atb.Operation(atb.LinearParam(has_bias=False, en_accum=True)).setup([x, x, total])
    plan.execute([x, x, total], out=[out])
    assert out.tolist() == total.tolist() == [[2, 2], [2, 2]]


def test_a_warm_unit_call_sees_a_freed_storage():
    x = randn(2, 1 << 18)[1]
    atb.softmax(x)
    x.untyped_storage().resize_(0)
    with refused("Softmax: x: .*storage was freed"):
        atb.softmax(x)


def paged(table=((0, 1),), lengths=(5,), starts=(0, 2)):
    def call(out):
        caches = randn(2, 2, 4, 1, 3)
        atb.paged_attention(randn(2, 1, 3), *caches, ints(table), ints(lengths), query_start_loc=ints(starts), out=out)

    return call


def packed(lengths):
    return lambda out: atb.self_attention(*randn(3, 2, 1, 3), ints(lengths), out=out)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: atb.gather(randn(4, 1, 3), ints([0, 4]), out=out), r"Gather.*indices.*\[0, 4\), got 4 at index 1"),
        (lambda out: atb.gather(randn(4, 1, 3), ints([0, -1]), out=out), "indices.*got -1 at index 1"),
        (lambda out: atb.gather(randn(4, 1, 3), torch.tensor([0, 2**32]), out=out), "indices.*got 4294967296"),
        (lambda out: atb.pad(randn(4, 3), ints([2, 3]), out=out[:, 0]), "Pad.*seq_len.*2 tokens left, got 3"),
        (lambda out: atb.pad(randn(4, 3), ints([2, -1]), out=out[:, 0]), "seq_len.*got -1"),
        (packed([1, 2]), "seq_len.*got 2 at index 1"),
        (paged(table=[[0, 2]]), r"PagedAttention.*block_table.*\[0, 2\), got 2"),
        (paged(lengths=[9]), "seq_lens.*8 slots, got 9"),
        (paged(lengths=[1]), "seq_lens.*2 new tokens, got 1"),
        (paged(starts=[0, 3]), "query_start_loc.*at most 2, got 3"),
    ],
)
def test_index_values_are_checked_before_out_is_written(call, message):
    out = torch.full((2, 1, 3), 7.0)
    with refused(message):
        call(out)
    assert (out == 7).all()


@pytest.mark.parametrize(("slots", "cause"), [([0, 1, 8], "below 8.*got 8"), ([3, 1, 3], "no other token has, got 3")])
def test_a_bad_slot_leaves_the_cache_alone(slots, cause):
    caches = torch.zeros(2, 2, 4, 1, 3)
    with refused(f"ReshapeAndCache.*slots.*{cause}"):
        atb.reshape_and_cache(*randn(2, 3, 1, 3), *caches, ints(slots))
    assert not caches.any()


def test_an_index_of_the_last_node_is_checked_before_the_first_node_writes():
    @atb.graph
    def step(k, keys, values, slots, rows):
        atb.reshape_and_cache(k, k, keys, values, slots)
        return atb.gather(keys, rows)

    caches = randn(2, 2, 4, 1, 3)
    before = bits(caches)
    with refused(r"Gather \(node 'Gather_1'\): indices"):
        step(randn(1, 1, 3), *caches, ints([0]), ints([2]))
    assert bits(caches) == before


def test_a_computed_index_is_checked_before_it_is_used():
    lookup, table = atb.graph(lambda table, ids: atb.gather(table, ids + 1)), randn(4, 3)
    assert torch.equal(lookup(table, ints([-1, 2])), table[[0, 3]])
    with refused("indices.*got 4 at index 1"):
        lookup(table, ints([0, 3]))
