"""`@atb.graph`: arguments and results, tensor arithmetic, and `explain`."""

import copy
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F

import atb_py as atb

from helpers import assert_close, kernels, randn, refused

Pair = namedtuple("Pair", "a b")


def test_arguments_and_results_may_be_nested():
    graph = atb.graph(lambda pair, *, more: {"sum": Pair(pair.a + more["x"][0], None), "rows": len(pair.b)})
    result = graph(Pair(torch.ones(1), randn(3)), more={"x": [torch.ones(1)]})
    assert (result["sum"].a.tolist(), result["sum"].b, result["rows"]) == ([2], None, 3)


def test_each_value_of_another_argument_gets_its_own_plan():
    scale, x = atb.graph(lambda x, factor: x * factor), torch.tensor([3])
    for factor in (2, 2.0, 3, True, 2):
        torch.testing.assert_close(scale(x, factor), x * factor)
    with refused("factor: expected a tensor or a hashable value, got set"):
        scale(x, {2})


def test_modules_and_methods():
    class Layer(torch.nn.Linear):
        @atb.graph
        def doubled(self, x):
            return self(x) * 2

    x = randn(2, 4)
    for layer in (Layer(4, 3), Layer(4, 3)):
        assert_close([atb.graph(layer)(x), layer.doubled(x)], [layer(x).detach(), layer(x).detach() * 2])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[1], x[-1, 2:], x[..., None, ::2], x[:, -9:9], x[3:1], x[:, 0, -1]),
        lambda x: (x.permute(2, 0, 1).reshape(-1, 4), x.transpose(0, -1).flatten(1), x[0].T, x.view(4, -1)),
        lambda x: (x.chunk(4, 1), x.split(3, -1), x.split([1, 3]), x.unbind(1), list(x)),
        lambda x: (x[:1].expand(2, 3, -1, -1), x[:, :1].squeeze(), x.squeeze(0), x.unflatten(1, (-1, 2))),
        lambda x: (torch.stack([x, -x], -1), torch.cat([x, x[:, :2]], dim=1), x.unsqueeze(-1)),
        lambda x: (2 - x, 2 / x, x**2, x**3, x.abs() ** -0.5, torch.ones(5) - x, torch.ones(5) / x),
        lambda x: (x > 0, 0.5 > x, x == x, x != x[0], (x > 0) * x, (x * 4).to(torch.int32), (x > 0) + 1),  # noqa: SIM300
        lambda x: (x @ x[0].T, x @ x.transpose(1, 2), F.linear(x, x[1], x[0, :, 0]), F.softmax(x, dim=1)),
        lambda x: (F.gelu(x, approximate="tanh"), F.relu(x), torch.sigmoid(x), x.half(), x.half() * torch.tensor(2.0)),
    ],
)
def test_tensor_methods_mean_what_they_mean_in_torch(function):
    x = randn(4, 6, 5, seed=0)
    torch.testing.assert_close(atb.graph(function)(x), function(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_number_is_compared_in_the_tensors_dtype(dtype):
    def compare(x):
        return x == 0.1, x > 0.1, x < 0.1, x != 0.1

    x = torch.tensor([0.1, 0.2], dtype=dtype)
    torch.testing.assert_close(atb.graph(compare)(x), compare(x))


def test_zeros_of_either_sign_stay_apart():
    graph = atb.graph(lambda x: (1 / (x * 0.0), 1 / (x * -0.0)))
    assert [y.item() for y in graph(torch.ones(1))] == [torch.inf, -torch.inf]


def test_in_place_arithmetic_means_what_it_means_in_torch():
    def add(x, y, own):
        x = alias = x * 2 if own else x
        x += y
        return alias

    x = torch.ones(1)
    assert (atb.graph(add)(x, torch.ones(1), True).item(), x.item()) == (3, 1)
    assert atb.graph(add)(x, torch.ones(1), False) is x
    assert x.item() == 2
    with refused(r"in place.*float32\[1\], got float32\[2\]"):
        atb.graph(add)(torch.ones(1), torch.ones(2), True)
    with refused(r"in place.*int64\[1\], got float32\[1\]"):
        atb.graph(add)(torch.tensor([1]), torch.ones(1), True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.cumprod(0),
        torch.fft.fft,
        lambda x: torch.div(x, 2, rounding_mode="floor"),
        lambda x: (x.__setitem__(0, 1), x * 2)[1],
        lambda x: torch.zeros(3).add_(x),
        lambda x: x * 2 if isinstance(x, torch.Tensor) and torch.is_tensor(x) else x + 100,
        lambda x: (x > 0) * (x > 0).sum(),
        lambda x: x[:0].chunk(2),
        lambda x: (x.__setitem__(x.argmax(), 0), (y := x.diag()).__setitem__((None, ..., x.argmin()), x), y)[2],
        lambda x: (x[x.argmax()], torch.eye(3)[None, ..., x.argmin() - 3], x.diag()[[0, 2], x.argmax()]),
    ],
)
def test_any_torch_code_gives_torchs_results_and_writes(function):
    graph = atb.graph(function)
    for ours in randn(2, 3):
        theirs = ours.clone()
        torch.testing.assert_close((graph(ours), ours), (function(theirs), theirs))


@pytest.mark.parametrize(
    "function",
    [lambda x: x if x[0] > 0 else -x, lambda x: x[x > 0], lambda x: x * x.sum().item(), lambda x: x.tolist()],
)
def test_values_cannot_steer_a_graph(function):
    with refused("values cannot steer a graph.*use torch.where"):
        atb.graph(function)(randn(3))


def test_a_traced_tensor_is_of_no_use_outside_its_function():
    leaked = []
    atb.graph(lambda x: leaked.append(x) or x)(randn(3))
    with refused("after its graph's function had returned"):
        leaked[0] + 1
    with refused("one of another"):
        atb.graph(lambda x: x + leaked[0])(randn(3))


def test_views_cost_no_launch():
    graph = atb.graph(lambda x: x.view(4, 3, 2).transpose(0, 1)[1:, ::2].split(1, -1)[1].exp())
    assert kernels(graph, randn(4, 6)) == ["elementwise"]


def test_explain_tells_what_fused_what_did_not_and_why():
    weight = randn(8, 8)

    @atb.graph
    def block(x):
        y = atb.linear(atb.rms_norm(x + x.exp()), weight)
        return y + x, y

    text = block.explain(atb.TensorSpec([3, 8], "float32"))
    assert "5 nodes, 4 launches" in text
    assert "residual add with the norm: Add_1, RmsNorm_2" in text
    assert "residual into the projection: Linear_3, Add_4: the result of Linear_3 is needed elsewhere" in text
    assert "arena: " in text


def test_explain_does_not_let_a_name_steer_the_terminal():
    builder = atb.Builder("\x1b[2J")
    builder.mark_output(builder.add_input("x"))
    assert builder.build().explain(randn(1)).startswith(r"\x1b[2J")


@pytest.mark.parametrize(
    "change",
    [
        lambda x, state: state.update(total=state["total"] + x),
        lambda x, state: state.update(total=x),
        lambda x, state: state.update(total=torch.ones(4)),
        lambda x, state: state.update(steps=state["steps"] + 1),
        lambda x, state: state.pop("total"),
        lambda x, state: state["past"].append(x),
        lambda x, state: state["past"].reverse(),
    ],
)
def test_a_change_to_a_list_or_dict_argument_reaches_the_caller(change):
    def step(x, state):
        change(x, state)
        return x * 2

    graph = atb.graph(step)
    for x in randn(2, 4):
        ours = {"total": randn(4), "steps": 0, "past": [randn(4), randn(4)]}
        theirs, past = copy.deepcopy(ours), ours["past"]
        torch.testing.assert_close((graph(x, state=ours), ours), (step(x, theirs), theirs))
        assert ours["past"] is past


def test_a_tensor_that_is_stored_in_an_object_is_refused_and_taken_back():
    class Remembering(torch.nn.Module):
        def forward(self, x):
            self.last = x * 2
            return x

    module = Remembering()
    with refused("stores a tensor in a Remembering"):
        atb.graph(module)(randn(3))
    assert not hasattr(module, "last")


def test_minus_zero_does_not_find_the_plan_of_zero():
    graph = atb.graph(lambda x, divisor: x / divisor)
    assert [graph(torch.ones(1), zero).item() for zero in (0.0, -0.0)] == [torch.inf, -torch.inf]


def test_autocast_is_followed():
    x, weight = randn(3, 16), randn(8, 16) / 4
    graph = atb.graph(lambda x: F.linear(x, weight))
    for enabled in (False, True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            torch.testing.assert_close(graph(x), F.linear(x, weight))


def test_a_written_tensor_may_be_put_back_in_its_list():
    def step(k, caches, slots):
        caches[:] = atb.reshape_and_cache(k, k, *caches, slots)
        return k * 2

    k, caches = randn(1, 1, 3), [torch.zeros(2, 4, 1, 3), torch.zeros(2, 4, 1, 3)]
    atb.graph(step)(k, caches, torch.tensor([5], dtype=torch.int32))
    assert all(torch.equal(cache[1, 1], k[0]) for cache in caches)
