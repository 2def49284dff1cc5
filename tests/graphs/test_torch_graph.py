"""`atb.graph` of a module: torch steps, `strict`, exported programs, narrower weights, and weights that change."""

import copy

import pytest
import torch
from torch import nn

import atb_py as atb
from atb_py.kernels.devices import backend_for
from atb_py.tiling.processors import Dot

from helpers import assert_close, kernels, randn, refused


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64), nn.LayerNorm(64))


@torch.no_grad()
def assert_follows(graph, module, x):
    assert_close(graph(x), module(x))


def running_product(x):
    return x.exp().cumprod(-1) + 1


def test_explain_names_a_torch_step_with_its_line():
    graph, x = atb.graph(running_product), randn(2, 3)
    assert_close(graph(x), running_product(x.double()))
    assert kernels(graph, x) == ["elementwise", "torch: cumprod", "elementwise"]
    line = running_product.__code__.co_firstlineno + 1
    assert f"cumprod, at {__file__}:{line}: return x.exp().cumprod(-1) + 1" in graph.explain(x)


def test_strict_refuses_a_torch_step_by_name():
    with refused(r"(?s)strict.*cumprod, at .*test_torch_graph.py"):
        atb.graph(running_product, strict=True)(randn(2, 3))
    with refused(r"(?s)strict.*running_product"):
        atb.graph(lambda x: atb.custom_op(running_product)(x), strict=True)(randn(2, 3))
    assert_follows(atb.graph(module := mlp(), strict=True), module, randn(3, 64))


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: nn.LSTM(4, 4), [(3, 2, 4), (5, 1, 4)]),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)), [(2, 3, 8, 8), (1, 3, 7, 9)]),
    ],
)
def test_layers_without_kernels_run_as_torch_steps(make, shapes):
    graph = atb.graph(module := make().eval())
    for shape in shapes:
        x = randn(*shape)
        assert_close(graph(x), module(x))


def test_a_random_step_draws_on_every_call():
    graph = atb.graph(lambda x: x + torch.rand(3))
    ours = [graph(torch.zeros(3)) for _ in range(2)]
    torch.manual_seed(0)
    assert_close(ours, [torch.rand(3), torch.rand(3)])


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = mlp()

    def forward(self, x, *, shift):
        y = atb.rms_norm(self.mlp(x).float() + shift)
        return {"y": y.view(x.shape[0], -1), "best": y.argmax(-1)}


@torch.no_grad()
def test_a_graph_is_shipped_as_an_exported_program(tmp_path):
    module, shapes = Head(), {"x": {0: torch.export.Dim("rows")}, "shift": None}
    program = torch.export.export(module, (randn(4, 64),), {"shift": randn(64)}, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "head.pt2")
    graph = atb.graph(torch.export.load(tmp_path / "head.pt2"), strict=True)
    for rows in (4, 7, 2):
        x, shift = randn(rows, 64), randn(64)
        assert_close(graph(x, shift=shift), module(x, shift=shift))
    assert "activation into the projection" in graph.explain(x, shift=shift)


@torch.no_grad()
def test_an_exported_program_may_have_been_decomposed():
    module, x = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval(), randn(2, 5, 16)
    assert_follows(atb.graph(torch.export.export(module, (x,)).run_decompositions(), strict=True), module, x)


def relative_error(result, truth):
    return float((result - truth).norm() / truth.norm())


def compiled(module, **options):
    torch.compiler.reset()
    return torch.compile(module, backend="atb", mode=None if options else "reduce-overhead", options=options or None)


@pytest.mark.parametrize("wrap", [atb.graph, compiled])
@torch.no_grad()
def test_int8_weights(wrap):
    module, x = mlp(), randn(40, 64)
    assert 1e-3 < relative_error(wrap(module, quantize="int8")(x), module(x)) < 2e-2


@pytest.mark.parametrize("wrap", [atb.graph, compiled])
@torch.no_grad()
def test_fast_precision_rounds_only_where_the_processor_gains(wrap):
    module, x = mlp(), randn(40, 64)
    error = relative_error(wrap(module, precision="fast")(x), module(x))
    assert error < 1e-2
    assert (error > 1e-4) == (Dot.BFLOAT16 in backend_for(torch.device("cpu")).processor.dots)


@pytest.mark.parametrize("choice", [{"quantize": "int3"}, {"precision": "rough"}])
def test_an_unknown_choice_is_refused(choice):
    with refused(f"{next(iter(choice))}: expected"):
        atb.graph(mlp(), **choice)


def fused_optimizer_step(module):
    with torch.enable_grad():
        module(randn(3, 64))[:, 0].sum().backward()
    torch.optim.AdamW(module.parameters(), lr=0.1, fused=True).step()


CHANGES = {
    "fused optimizer": fused_optimizer_step,
    "merged LoRA": lambda module: module[0].weight.data.add_(randn(96, 2) @ randn(2, 64)),
    "dtype round trip": lambda module: module.bfloat16().float(),
    "load_state_dict": lambda module: module.load_state_dict(mlp().state_dict()),
    "one value": lambda module: module[2].weight[5, 7].add_(3),
    "new parameter": lambda module: setattr(module[2], "bias", nn.Parameter(randn(64))),
    "new layer": lambda module: module.__setitem__(1, nn.Tanh()),
    "attribute": lambda module: setattr(module[3], "eps", 1.0),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("wrap", [atb.graph, compiled])
@torch.no_grad()
def test_a_change_to_a_module_is_followed(wrap, change):
    module, x = mlp(), randn(3, 64)
    fast, before = wrap(module), copy.deepcopy(module)
    assert_follows(fast, module, x)
    CHANGES[change](module)
    assert relative_error(module(x), before(x)) > 1e-3
    assert_follows(fast, module, x)


@torch.no_grad()
def test_a_buffer_that_the_module_writes_stays_live():
    module = nn.BatchNorm1d(4)
    graph, twin = atb.graph(module), copy.deepcopy(module)
    for x in randn(3, 5, 4):
        assert_close((graph(x), module.state_dict()), (twin(x), twin.state_dict()))
