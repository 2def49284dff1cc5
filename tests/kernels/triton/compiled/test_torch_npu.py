"""Every use of torch_npu, held to its wheel. That is only read: installed, it breaks `import torch` without CANN."""

import ast
import re
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
import yaml

import atb_py as atb
from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.passes import Options
from atb_py.kernels import accelerator
from atb_py.kernels.accelerator.vendor import Ascend
from atb_py.kernels.packing import Wishes

from helpers import kernels, randn
from simulated import ON_ASCEND

pytestmark = pytest.mark.skipif(not ON_ASCEND, reason="needs the wheel of torch-npu")

CALLS = [
    node
    for path in Path(accelerator.__file__).parent.glob("*.py")
    for top in ast.parse(path.read_text()).body
    if getattr(top, "name", "") != "Cuda"
    for node in ast.walk(top)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
]


def calls_on(receiver):
    found = [call for call in CALLS if re.search(f"{receiver}$", ast.unparse(call.func.value))]
    assert found
    return found


@pytest.fixture(scope="module")
def wheel():
    [path] = Path(triton.__file__).parents[1].glob("wheels/torch_npu-*.whl")
    return zipfile.ZipFile(path)


@pytest.fixture(scope="module")
def definitions(wheel):
    """The functions and classes of torch_npu.npu, by name."""
    modules = [ast.parse(wheel.read(f"torch_npu/npu/{name}.py")) for name in ("__init__", "utils", "streams", "graphs")]
    return {node.name: node for module in modules for node in module.body if hasattr(node, "name")}


def method(definition, *names):
    return next(node for node in definition.body if getattr(node, "name", "") in names)


def assert_fits(call, definition, *, skip=0):
    if isinstance(definition, ast.ClassDef):
        definition, skip = method(definition, "__new__", "__init__"), 1
    names = [argument.arg for argument in definition.args.args[skip:]]
    required, named = names[: len(names) - len(definition.args.defaults)], {word.arg for word in call.keywords}
    assert len(call.args) <= len(names), ast.unparse(call)
    assert set(required[len(call.args) :]) <= named <= set(names[len(call.args) :]), ast.unparse(call)


def test_calls_of_the_runtime(wheel, definitions):
    exported = wheel.read("torch_npu/npu/__init__.py").decode()
    for call in calls_on("runtime"):
        assert f'"{call.func.attr}"' in exported
        assert_fits(call, definitions[call.func.attr])


def test_calls_on_streams_and_graphs(definitions):
    for call in calls_on(r"stream(\(\))?"):
        assert_fits(call, method(definitions["Stream"], call.func.attr), skip=1)
    assert method(definitions["Stream"], "__hash__")
    assert method(definitions["NPUGraph"], "replay")


def test_a_call_that_does_not_fit_is_caught(definitions):
    with pytest.raises(AssertionError):
        assert_fits(ast.parse("graph(g, queue=s)", mode="eval").body, definitions["graph"])


def test_the_device_properties(wheel, monkeypatch):
    library = wheel.read("torch_npu/lib/libtorch_npu.so")

    class Properties:
        def __getattr__(self, name):
            assert f"{name}\0".encode() in library
            return 24 if "cube" in name else 48

    stand_in = SimpleNamespace(npu=SimpleNamespace(get_device_properties=lambda _index: Properties()))
    monkeypatch.setitem(sys.modules, "torch_npu", stand_in)
    platform = Ascend().platform(torch.device("cpu"))
    assert (platform.cores, platform.cube_cores) == (48, 24)


def test_the_int8_product(wheel, vendor, monkeypatch):
    """torch's dispatcher holds the call to the wheel's schema, and runs the formula that torch_npu documents."""
    [name] = {call.func.attr for call in calls_on("_torch_npu")}
    listed = yaml.load(wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"), yaml.CSafeLoader)
    [schema] = [entry["func"] for entry in listed["custom"] if entry["func"].startswith(f"{name}(")]

    def product(x, weight, antiquant_scale):
        assert (x.dim(), weight.dim(), weight.dtype, antiquant_scale.dtype) == (2, 2, torch.int8, x.dtype)
        return (x.float() @ (weight * antiquant_scale.float())).to(x.dtype)

    library = torch.library.Library("npu_wheel", "DEF")
    library.define(schema)
    library.impl(name, product, "CPU")
    monkeypatch.setitem(
        sys.modules, "torch_npu", SimpleNamespace(npu=None, **{name: getattr(torch.ops.npu_wheel, name)})
    )
    vendor.multiplies_int8, vendor.int8_matmul = Ascend.multiplies_int8, Ascend().int8_matmul

    x, weight = randn(5, 64, dtype=torch.bfloat16), randn(48, 64, dtype=torch.bfloat16)
    graph = FunctionGraph(lambda x: atb.linear(x, weight), Options(weights=Wishes(bits=8)))
    assert kernels(graph, x) == ["torch: int8 matmul"]
    truth = x.double() @ weight.double().T
    assert (graph(x) - truth).norm() < 0.01 * truth.norm()
