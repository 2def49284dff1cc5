"""Every use of torch_npu, held to its wheel. That is only read: installed, it breaks `import torch` without CANN."""

import ast
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import npu_wheel
import pytest
import torch
from npu_wheel import LISTED, ND, NZ, OPERATORS, schema

from atb_py.kernels import accelerator
from atb_py.kernels.accelerator.ascend.vendor import Ascend

from simulated import ON_ASCEND

pytestmark = pytest.mark.skipif(not ON_ASCEND, reason="needs the wheel of torch-npu")

CALLS = [
    node
    for path in Path(accelerator.__file__).parent.rglob("*.py")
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
    return npu_wheel.wheel()


@pytest.fixture(scope="module")
def definitions(wheel):
    """The functions and classes of torch_npu.npu, by name."""
    modules = [
        ast.parse(wheel.read(f"torch_npu/npu/{name}.py"))
        for name in ("__init__", "utils", "memory", "streams", "graphs")
    ]
    return {node.name: node for module in modules for node in module.body if hasattr(node, "name")}


def method(definition, *names):
    return next(node for node in definition.body if getattr(node, "name", "") in names)


def assert_fits(call, definition, *, skip=0):
    if isinstance(definition, ast.ClassDef):
        definition, skip = method(definition, "__new__", "__init__"), 1
    names = [argument.arg for argument in definition.args.args[skip:]]
    required, named = names[: len(names) - len(definition.args.defaults)], {word.arg for word in call.keywords} - {None}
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


def test_the_operators_are_exported_and_each_has_a_stand_in(wheel):
    exported = wheel.read("torch_npu/utils/custom_ops.py").decode()
    used = {call.func.attr for call in calls_on(r"torch_npu\(\)")}
    assert used == {*OPERATORS, "npu_format_cast"}
    for name in used:
        assert f"torch_npu.{name} = torch.ops.npu.{name}\n" in exported


def test_the_cast_to_nz(wheel):
    assert schema("npu_format_cast").startswith("npu_format_cast(Tensor self, int acl_format, *")
    formats, config = (wheel.read(f"torch_npu/npu/{name}.py").decode() for name in ("_format", "npu_config"))
    assert {f"ND = {ND}", f"FRACTAL_NZ = {NZ}"} <= set(map(str.strip, formats.splitlines()))
    assert '{"ALLOW_INTERNAL_FORMAT": "enable" if value else "disable"}' in config
    assert "torch_npu._C._npu_getOption(" in config


def test_a_graph_can_be_given_new_lengths(wheel, definitions):
    assert "auto_dispatch_capture" in [argument.arg for argument in method(definitions["graph"], "__init__").args.args]
    assert "self.graph_dispatch_mode = _GraphDispatchMode()" in ast.unparse(definitions["NPUGraph"])
    assert "with torch.npu.stream(self.update_stream)" in ast.unparse(definitions["_GraphDispatchMode"])
    for call in calls_on("^graph"):
        assert_fits(call, method(definitions["NPUGraph"], call.func.attr), skip=1)
    handlers = wheel.read("torch_npu/npu/_npugraph_handlers/ifa_handler.py").decode()
    assert '"npu_fused_infer_attention_score_v2.default"' in handlers
    assert '"actual_seq_kvlen"' in handlers


def test_a_view_of_the_arena_s_bytes_has_its_own_element_size(wheel):
    """The arena is uint8, and `set_` gives it other dtypes. CANN is told the storage's bytes and the view's size."""
    assert "- set_.source_Storage_storage_offset" in wheel.read(LISTED).decode()
    header = wheel.read("torch_npu/include/third_party/op-plugin/op_plugin/utils/op_api_common_base.h").decode()
    assert "// at_tensor.storage().nbytes()" in header
    assert "// at_tensor.itemsize()" in header
