"""Operation, Plan and the unit calls' `out=`."""

import gc

import pytest
import torch
import torch.nn.functional as F

import atb_py as atb

from helpers import assert_close, bits, ints, kernels, randn, refused


@pytest.fixture
def linear():
    return atb.Operation(atb.LinearParam(has_bias=False))


@pytest.fixture
def two_layers():
    return atb.graph(lambda x, w: atb.linear(atb.linear(x, w), w))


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
