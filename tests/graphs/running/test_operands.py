"""The memory that a caller hands to a call: `out=`, a workspace, and inputs written in place."""

import cProfile
import pstats

import pytest
import torch

import atb_py as atb

from helpers import assert_close, bits, ints, randn, refused


@pytest.fixture
def two_layers():
    return atb.graph(lambda x, w: atb.linear(atb.linear(x, w), w))


def test_a_given_workspace_is_used_and_not_overrun(two_layers):
    inputs = [randn(5, 8), randn(8, 8)]
    plan = two_layers.setup(inputs)
    memory = torch.full((plan.workspace_size + 200,), 255, dtype=torch.uint8)
    assert bits(plan.execute(inputs, workspace=memory[99:-101])) == bits(plan.execute(inputs))
    assert (memory[99:-101] != 255).any()
    assert (torch.cat([memory[:99], memory[-101:]]) == 255).all()


def test_a_bad_workspace_is_refused(two_layers):
    x, weight = randn(5, 8), randn(8, 8)
    plan = two_layers.setup([x, weight])
    memory = torch.zeros(2 * plan.workspace_size, dtype=torch.uint8)
    for workspace in (memory[: plan.workspace_size - 1], memory[::2], memory.float(), memory.to("meta"), b"bytes"):
        with refused("workspace: expected"):
            plan.execute([x, weight], workspace=workspace)
    with refused("workspace: expected its own memory, got x's"):
        plan.execute([memory[:160].view(torch.float32).view(5, 8), weight], workspace=memory)


@pytest.mark.parametrize("place", [lambda m: m[:4], lambda m: m[::2], lambda m: m.view(5, 8)[:, :4].T])
def test_out_may_have_any_strides(place):
    x, memory = randn(4, 5), torch.zeros(8, 5)
    out = place(memory)
    assert atb.softmax(x, out=out) is out
    assert_close(out, x.double().softmax(-1))
    assert memory.count_nonzero() == 20


@pytest.mark.parametrize("shift", [0, 1, 64])
def test_out_may_overlap_an_input(shift):
    memory, weight = randn(64 * 65), randn(64, 64)
    x, out = (memory[start : start + 64 * 64].view(64, 64) for start in (0, shift))
    truth = x.double() @ weight.double().T
    assert_close(atb.linear(x, weight, out=out), truth)


@pytest.mark.parametrize("out", [randn(3, 2), randn(2, 3).half(), randn(3).expand(2, 3), [], "x", [randn(2, 3)] * 2])
def test_a_wrong_out_is_refused(out):
    with refused("Softmax: out: expected"):
        atb.softmax(randn(2, 3), out=out)


def test_outs_that_share_memory_are_refused_but_may_interleave():
    x, memory = randn(4), torch.empty(4, 2)
    with refused("share no memory"):
        atb.trig(x, out=[memory[:, 0], memory[:, 0], None])
    atb.trig(x, out=[memory[:, 0], memory[:, 1], None])
    assert_close(memory, torch.stack([x.double().sin(), x.double().cos()], 1))


def test_a_written_input_must_have_its_own_elements():
    k, cache, slots = randn(1, 1, 3), torch.zeros(2, 4, 1, 3), ints([5])
    with refused("its own memory"):
        atb.reshape_and_cache(k, k, cache, cache, slots)
    with refused("its own memory"):
        atb.reshape_and_cache(cache[0, :1], k, cache, cache.clone(), slots)
    with refused("key_cache.*expanded"):
        atb.reshape_and_cache(k, k, cache[:1].expand(2, 4, 1, 3), cache.clone(), slots)
    assert not cache.any()


def test_a_known_layout_is_still_checked_for_where_it_lies():
    """The same shapes and strides on every call, so only the addresses tell the cases apart."""
    memory, weight = randn(3, 64, 64), randn(64, 64)
    for x, out in [(0, 1), (0, 0), (0, 1), (1, 1), (2, 0)]:
        truth = memory[x].double() @ weight.double().T
        assert_close(atb.linear(memory[x], weight, out=memory[out]), truth)
        memory[out] = randn(64, 64)

    x, rows = randn(4), torch.empty(2, 4)
    for _ in range(2):
        atb.trig(x, out=[rows[0], rows[1], None])
        with refused("Trig: out: expected tensors that share no memory"):
            atb.trig(x, out=[rows[0], rows[0], None])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda out: out.untyped_storage().resize_(4), "storage was freed or shrunk"),
        (lambda out: out.t_(), r"expected float32\[2, 3\]"),
        (lambda out: out.as_strided_((2, 3), (0, 1)), "distinct elements"),
        (lambda out: setattr(out, "data", out.view(torch.int32)), "got torch.int32"),
        (lambda out: out.requires_grad_(), "no gradients"),
    ],
)
def test_an_out_that_was_accepted_is_refused_once_it_changes(change, cause):
    x, out = randn(2, 3), torch.empty(2, 3)
    atb.softmax(x, out=out)
    change(out)
    with refused(f"Softmax: out: .*{cause}"):
        atb.softmax(x, out=out)


def test_a_parameter_may_be_out_only_without_gradients():
    x, out = randn(2, 3), torch.nn.Parameter(torch.empty(2, 3))
    with torch.no_grad():
        assert_close(atb.softmax(x, out=out), x.double().softmax(-1))
    with refused("no gradients"):
        atb.softmax(x, out=out)


def test_a_negated_view_may_be_out():
    x, memory = randn(2, 3), torch.empty(2, 3)
    atb.softmax(x, out=memory)
    atb.softmax(x, out=torch._neg_view(memory))
    assert_close(-memory, x.double().softmax(-1))


def test_checking_a_known_out_is_a_few_steps():
    """Counted in Python's calls, which unlike time are the same on every run."""
    x, out = randn(2, 3), torch.empty(2, 3)

    def calls(**options):
        atb.softmax(x, **options)
        with cProfile.Profile() as profile:
            atb.softmax(x, **options)
        return pstats.Stats(profile).total_calls

    assert calls(out=out) - calls() <= 20


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.untyped_storage().resize_(4), "storage was freed or shrunk"),
        (lambda x: x.t_(), "as planned"),
        (lambda x: setattr(x, "data", x.view(torch.int32)), "as planned"),
        (lambda x: x.requires_grad_(), "no gradients"),
    ],
)
def test_an_input_that_a_plan_accepted_is_refused_once_it_changes(change, cause):
    x, out = randn(2, 3), torch.empty(2, 3)
    plan = atb.graph(atb.softmax).setup([x])
    for _ in range(2):
        assert_close(plan.execute([x], out=[out.zero_()]), [x.double().softmax(-1)])
    change(x)
    for _ in range(2):
        with refused(cause):
            plan.execute([x], out=[out])
