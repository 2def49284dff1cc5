"""Operation and Plan."""

import gc

import pytest
import torch
import torch.nn.functional as F

import atb_py as atb

from helpers import assert_close, ints, kernels, randn, refused


@pytest.fixture
def linear():
    return atb.Operation(atb.LinearParam(has_bias=False))


def test_an_operation_describes_itself(linear):
    assert repr(linear) == "op name: LinearOperation, input_num: 2, output_num: 1"


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [([randn(2, 3)], r"2 inputs \(x, weight\), got 1"), ([randn(2, 3), None], "weight"), (randn(2, 3), "a list")],
)
def test_wrong_inputs_are_refused(linear, inputs, cause):
    with refused(f"LinearOperation: .*{cause}"):
        linear.forward(inputs)


def test_specs_meta_tensors_and_tensors_give_one_plan(linear):
    tensors = [randn(2, 3), randn(4, 3)]
    specs = [atb.TensorSpec([2, 3], torch.float32), atb.TensorSpec([4, 3], "float32")]
    plans = [linear.setup(inputs) for inputs in (tensors, specs, [t.to("meta") for t in tensors])]
    assert plans[0].launches == plans[1].launches == plans[2].launches
    assert [launch.kernel for launch in plans[0].launches] == ["linear"]
    for plan in plans:
        x, weight = randn(2, 3), randn(4, 3)
        assert_close(plan.execute([x, weight]), x.double() @ weight.double().T)


@pytest.mark.parametrize("x", [randn(3, 3), randn(2, 3).half(), randn(1, 2, 3), None, torch.empty(2, 3, device="meta")])
def test_a_plan_refuses_other_specs(linear, x):
    plan = linear.setup([randn(2, 3), randn(4, 3)])
    with refused("as planned|like x"):
        plan.execute([x, randn(4, 3)])


def test_a_plan_does_not_misread_other_strides(linear):
    plan, x, weight = linear.setup([randn(2, 3), randn(4, 3)]), randn(3, 2).T, randn(9, 7)[1::2, 1::2]
    assert_close(plan.execute([x, weight]), x.double() @ weight.double().T)


def test_a_plan_keeps_its_constants_alive():
    def make():
        weight = randn(500, 300, seed=1)
        return atb.graph(lambda x: atb.linear(x, weight)).setup([randn(2, 300)])

    plan, x = make(), randn(2, 300)
    gc.collect()
    reused = [torch.full((500, 300), torch.nan) for _ in range(4)]
    assert_close(plan.execute([x]), x.double() @ randn(500, 300, seed=1).double().T)
    assert all(tensor.isnan().all() for tensor in reused)


def test_results_do_not_share_memory_with_inputs_or_later_results():
    x, views = randn(2, 3), atb.graph(lambda x: (x, x.T, y := x + 1, y))
    results = [x, *views(x), *views(x)]
    assert len({result.data_ptr() for result in results}) == len(results)


def test_slices_of_a_fused_projection_are_not_copied():
    q, k, v = (part.unflatten(1, (-1, 8)) for part in randn(5, 64).split([32, 16, 16], 1))
    assert kernels(atb.graph(atb.self_attention), q, k, v, ints([5])) == ["attention"]


def test_asking_for_a_gradient_fails():
    x = randn(2, 3).requires_grad_()
    loss = (atb.softmax(x) + x).sum()
    with refused("no gradients"):
        loss.backward()
    with refused("no gradients"):
        atb.softmax(x, out=torch.empty(2, 3))
    with refused("torch.func"):
        torch.func.grad(lambda x: atb.softmax(x).sum())(randn(7, 11))
    with torch.no_grad():
        assert not atb.softmax(x).requires_grad


def test_autograd_notices_our_writes():
    x, factor = randn(3).requires_grad_(), randn(3)
    loss = (x * factor).sum()
    atb.softmax(randn(3), out=factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_plan_made_in_one_of_torchs_modes_serves_the_others():
    weight, x = randn(4, 3), randn(2, 3)
    inner = atb.graph(lambda x, w: atb.linear(x, atb.linear(w, w[:3])))
    layer = atb.graph(lambda x: inner(x, weight))
    truth = F.linear(x.double(), F.linear(weight.double(), weight[:3].double()))
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        first = layer(x)
        assert atb.softmax(first, out=torch.empty_like(first)).device.type == "cpu"
    assert_close([first, layer(x)], [truth, truth])
