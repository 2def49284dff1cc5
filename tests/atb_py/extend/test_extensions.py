"""How extensions are found, and how broken ones are refused. tests/install builds a whole one."""

import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, make_dataclass
from enum import IntEnum

import pytest
import torch

import atb_py as atb
from atb_py.check import support
from atb_py.cli.new_op import new_op
from atb_py.extend.tiling import RangeTiling, Scratch, TensorSpec
from atb_py.kernels import triton
from atb_py.kernels.cpu import isa
from atb_py.kernels.devices import backend_for
from atb_py.tiling.base.struct import fingerprint

from extending import declare, installed
from helpers import refused

LIBRARY = f"libkernels_{isa.candidates()[0].library}.so"

# Without a C++ kernel, so the op runs its reference and its rule is declined.
SOURCES_ALONE = """
import sys, torch, atb_py as atb
assert "my_gate" not in sys.modules
x = torch.randn(3, 8)
explained = str(atb.graph(lambda x, y: x * y.sigmoid()).explain(x, x + 1))
assert "my_gate" in explained and "has no kernel for the result" in explained, explained
torch.testing.assert_close(torch.ops.atb_py.my_gate(x, x, 2.0), x * (2 * x).sigmoid())

from atb_py.check import case, manual, support
entries = {entry.name: entry for entry in support.catalogue()}
assert [entries["MyGate"].ways(device) for device in support.DEVICES] == ["torch", "kernel", "kernel"]
assert "MyGate" not in manual.markdown(entries.values())
assert [group.name for group in case.groups()][-2:] == ["my_gate.calls", "my_gate.fused"]
"""

REQUIRED_FIELD = """
from atb_py.extend.op import Binding, Op, Param

class Same(Op):
    inputs = ("x",)
    def infer(self, x):
        return [x]

class SameParam(Param):
    strict: bool
    def _bind(self):
        return Binding(Same(), Same.inputs)
"""
ITS_CASES = """
from atb_py.extend.testing import Case, group
from plug import SameParam

@group()
def same(t):
    yield Case("strict", SameParam(True), t(3))
"""


@pytest.fixture
def plug(tmp_path, monkeypatch):
    """Installs a package of these files, and gives its folder."""

    def install(files):
        for name, text in {"__init__.py": "", **files}.items():
            (tmp_path / "plug" / name).parent.mkdir(exist_ok=True)
            (tmp_path / "plug" / name).write_text(text)
        stack.enter_context(installed(monkeypatch, tmp_path, "plug"))
        return tmp_path / "plug"

    with ExitStack() as stack:
        yield install


def plan():
    return atb.graph(lambda x: x + 1)(torch.ones(2))


def test_an_extension_is_imported_by_the_first_plan_and_no_sooner(tmp_path):
    new_op("my_gate", tmp_path)
    declare(tmp_path / "src", "my_gate")
    path = os.pathsep.join(filter(None, [str(tmp_path / "src"), os.environ.get("PYTHONPATH")]))
    subprocess.run([sys.executable, "-c", SOURCES_ALONE], env={**os.environ, "PYTHONPATH": path}, check=True)


def test_it_may_run_a_graph_while_it_is_imported(plug):
    plug({"__init__.py": "import torch, atb_py\nTWO = atb_py.graph(lambda x: x * 2)(torch.ones(()))"})
    assert plan().tolist() == [2, 2]
    assert sys.modules["plug"].TWO == 2


def test_a_param_may_have_a_field_without_a_default(plug):
    plug({"__init__.py": REQUIRED_FIELD, "cases.py": ITS_CASES})
    [entry] = [entry for entry in support.catalogue() if entry.param.__module__ == "plug"]
    assert [mode.settings for mode in entry.modes] == [("strict=True",)]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"__init__.py": "import absent"}, "ModuleNotFoundError: No module named 'absent'"),
        ({"fusion.py": "1 / 0"}, "ZeroDivisionError"),
        ({LIBRARY: "no library"}, f"{LIBRARY}: file too short"),
        ({"libkernels_other.so": ""}, f"expected {LIBRARY}, got only libkernels_other.so"),
    ],
)
def test_a_broken_one_is_named(plug, files, cause):
    plug(files)
    with refused(f"the extension plug cannot be loaded: .*{cause}.*`pip uninstall plug-dist`"):
        plan()


@pytest.mark.parametrize(
    ("source", "built_for"),
    [('extern "C" int atb_interface_version() { return 999; }', "version 999"), ("", "no version")],
)
def test_a_library_for_another_interface_is_refused(plug, source, built_for):
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", plug({}) / LIBRARY]
    subprocess.run(command, input=source, text=True, check=True)
    with refused(rf"plug/{LIBRARY} was built for {built_for} of the kernel interface, and this atb-py has version \d"):
        plan()


def test_it_cannot_take_the_name_of_another_kernel(plug):
    folder = plug({"triton/pad.py": "\nKERNEL = None"})
    (folder / LIBRARY).symlink_to(isa._library(isa.candidates()[0].library))
    for load in (plan, triton.modules):
        with refused("the extension plug cannot be loaded: there is already a kernel named"):
            load()


def test_a_kernel_compiled_for_other_fields_is_refused():
    @dataclass(frozen=True, kw_only=True)
    class Swapped(RangeTiling):
        vec: TensorSpec
        mat: TensorSpec
        out: TensorSpec

        def tile(self, platform):
            return self

    Swapped.kernel, spec = "colwise_mul", TensorSpec((0,), "complex64")
    with refused("the kernel colwise_mul was compiled for other fields than .* has: build it again"):
        backend_for(torch.device("cpu")).launch_once(Swapped(vec=spec, mat=spec, out=spec))


def test_a_fingerprint_tells_apart_fields_of_one_size():
    kinds = [int, float, Scratch.Float, Scratch.Int32, IntEnum("Mode", "A B"), IntEnum("Mode", "B A")]
    assert len({fingerprint(make_dataclass("Struct", [("field", kind)])) for kind in kinds}) == len(kinds)
