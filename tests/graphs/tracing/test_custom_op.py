import pytest
import torch

import atb_py as atb

from helpers import assert_close, kernels, randn, refused


@atb.custom_op
def top(x, k):
    return tuple(x.topk(k))


def test_it_runs_between_native_launches():
    graph, x = atb.graph(lambda x: (top(-x, k=2)[0] * 2, top(x, 1)[1])), randn(3, 5)
    assert kernels(graph, x) == ["elementwise", "torch: top", "elementwise", "torch: top"]
    for x in (randn(3, 5), randn(4, 5), randn(9, 6)):
        assert_close(graph(x), ((-x).topk(2).values * 2, x.argmax(1, keepdim=True)))


def test_outside_a_graph_it_is_the_function():
    assert top(torch.tensor([1.0, 3.0]), 1)[1].item() == 1


def test_calls_are_not_merged_dropped_or_reordered():
    seen = []
    note = atb.custom_op(lambda x, tag: seen.append(tag) or x, infer=lambda x, tag: x)
    atb.graph(lambda x: [note(x.exp(), "a"), note(x, "b"), note(x, "b")][1])(randn(1))
    assert seen == ["a", "b", "b"]


def test_a_plan_may_run_inside_it():
    inner = atb.graph(lambda x: atb.softmax(atb.softmax(x * 100)))
    op, x = atb.custom_op(inner.__call__), randn(3, 5)
    graph = atb.graph(lambda x: op(y := x.tanh()) + y)
    assert_close(graph(x), inner(x.tanh()) + x.tanh())


def test_tensors_that_it_captures_are_live():
    factor = torch.ones(1)
    graph = atb.graph(atb.custom_op(lambda x: x * factor))
    for size in (1, 2, 2):
        factor += 1
        assert torch.equal(graph(torch.ones(size)), factor.expand(size))


@pytest.mark.parametrize("infer", [None, lambda x: x])
@pytest.mark.parametrize("read", [lambda count: count, lambda count: count[1:], lambda count: count * 2])
def test_a_tensor_that_it_writes_is_never_read_stale(read, infer):
    count = torch.zeros(2)
    counting = atb.custom_op(lambda x: x + count.add_(1), infer=infer)
    with refused("wrote a tensor that the graph holds as a constant"):
        atb.graph(lambda x: counting(x) + read(count))(torch.zeros(2))
    assert torch.equal(atb.graph(lambda x: counting(x))(torch.zeros(2)), count)


def test_its_own_errors_pass_through_and_the_graph_still_works():
    graph = atb.graph(atb.custom_op(torch.linalg.inv, infer=lambda x: x))
    with pytest.raises(torch.linalg.LinAlgError):
        graph(torch.zeros(2, 2))
    assert torch.equal(graph(torch.eye(2)), torch.eye(2))


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        (atb.custom_op(lambda x: x.add_(1)), "must not write its inputs"),
        (atb.custom_op(lambda x: x[x > 0]), r"shapes \[\[0\]\], as planned, got \[\[2\]\]"),
        (atb.custom_op(lambda x: x / 3, infer=lambda x: atb.TensorSpec(x.shape, "int32")), "int32.*as planned"),
        (atb.custom_op(lambda x: (x, x.sum().item())), "a tensor, got float"),
        (atb.custom_op(torch.linalg.inv), "failed on zeros.*infer="),
    ],
)
def test_a_function_that_breaks_the_rules_is_refused(op, cause):
    with refused(cause):
        atb.graph(lambda x: op(x))(torch.ones(2))
